"""What a stored journal must mean to every later version, whatever its policy and its wording."""


def facts_of(status):
    return {
        "paused": status.settings.paused,
        "jobs": {
            job.job: " ".join(
                [job.state, str(job.generation), *(node for part in job.slices for node in part.nodes)]
            )
            for job in status.jobs
        },
        "nodes": {
            node.node: " ".join([node.state, *node.faults]) for rack in status.racks for node in rack.nodes
        },
    }
