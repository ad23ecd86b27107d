"""The program that is each rank of a job made from an sbatch script. It plays Slurm's part within that job.

    script ── srun ──▶ head, on the first node ──▶ a `TaskHost` on each of its nodes ── tasks

The head runs the script once every node has joined it. `srun` asks the head for a step, the head lays it
out, and the nodes start its tasks. Their input, output and exit codes travel the same way. When the script
ends, the head tells the nodes to leave, and its exit code is the job's.

Because the program is the rank, tasks have the job's user, directory, image and secrets on agents and in pods
alike, and executors need not know of steps. The price is that it travels in `run.command`, where `launch`
joins these modules into one. They use only the library of Python 3.9, and no two define the same name.
What cannot be done as it is asked is a ValueError, whose message the script's user gets.
"""
