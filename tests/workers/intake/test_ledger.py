"""The breaker's rule."""

import pytest

from keelrack.core import initial_state, step
from keelrack.core.queries import views
from keelrack.events.schema import NodeFailed, NodeRecovered, RackRegistered
from keelrack.workers.intake.ledger import WINDOW_S, Census, Ledger, rule_on, sift


class Site:
    """The reducer hears what is held and taken back, but of no fault, so every node can be failed again."""

    def __init__(self, racks, size=18, **settings):
        self.racks = [[f"r{rack}-n{n}" for n in range(size)] for rack in range(racks)]
        self.nodes = [node for rack in self.racks for node in rack]
        self.ledger, self.now_s, self.state, self.blind = (
            Ledger(**settings),
            1_000_000,
            initial_state(),
            False,
        )
        self.tell(RackRegistered(rack=f"r{n}", nodes=tuple(nodes)) for n, nodes in enumerate(self.racks))

    def tell(self, events):
        for event in events:
            self.state, _ = step(self.state, event, 0)

    @property
    def fleet(self):
        return Census.of(views.status(self.state, 0, 0).racks)

    def send(self, *events, standing=False):
        fleet = None if self.blind else self.fleet
        self.ledger, self.last = sift(self.ledger, events, fleet, self.now_s, standing)
        self.tell([*self.last.news, *(each for each in self.last.passed if isinstance(each, NodeRecovered))])
        return [event.node for event in self.last.passed]

    def fail(self, nodes, cause="Wrong", id="1", standing=False):
        fault = f"kubernetes/{cause}" if standing else f"alert/{cause}/x"
        return self.send(*(NodeFailed(node=node, fault=fault, id=id) for node in nodes), standing=standing)

    def trickle(self, nodes, cause="Wrong"):
        return [node for node in nodes if self.fail([node], cause)]

    def rule(self, ruling):
        events = [report.event for report in self.fleet.held.values()]
        self.ledger = rule_on(self.ledger, events, ruling, self.now_s)
        self.tell(NodeRecovered(node=event.node, fault=event.fault) for event in events)

    @property
    def held(self):
        return [node for node, _ in self.fleet.held]


@pytest.mark.parametrize(("racks", "size"), [(1, 18), (2, 4), (2, 18), (40, 18)])
@pytest.mark.parametrize("way", [Site.fail, Site.trickle])
def test_a_whole_rack_and_a_stray_node_pass_on_a_fleet_of_any_size(racks, size, way):
    site = Site(racks, size)
    nodes = list(dict.fromkeys([site.nodes[-1], *site.racks[0]]))
    assert way(site, nodes) == nodes


def test_a_rule_that_fires_everywhere_at_once_fails_no_node_and_raises_one_alarm():
    site = Site(4)
    assert (site.fail(site.nodes[1:]), site.last.tripped) == ([], ["alert/Wrong"])
    assert (site.fail(site.nodes), site.last.tripped) == ([], [])
    assert sorted(site.held) == sorted(site.nodes)


def test_a_trickle_is_stopped_after_a_rack_and_the_share():
    site = Site(10)
    assert site.trickle(site.nodes) == site.nodes[:36]
    assert site.held == site.nodes[36:]


@pytest.mark.parametrize("storm", [Site.fail, Site.trickle])
@pytest.mark.parametrize("way", [Site.fail, Site.trickle])
def test_a_rack_loses_power_while_a_wrong_rule_is_held(storm, way):
    site = Site(4)
    storm(site, site.nodes)
    assert way(site, site.racks[3], "PowerLost") == site.racks[3]


def test_many_causes_together_have_a_limit_too():
    site = Site(10)
    assert [node for node in site.nodes if site.fail([node], cause=node)] == site.nodes[:72]


@pytest.mark.parametrize("step_s", [WINDOW_S, 30 * 86_400, -86_400])
def test_time_ends_the_count_but_frees_no_report(step_s):
    site = Site(4)
    site.fail(site.nodes[1:])
    site.now_s += step_s
    assert site.fail(site.nodes) == site.nodes[:1]
    assert site.held == site.nodes[1:]


def test_what_is_held_stays_so_when_the_ledger_is_lost():
    site = Site(4)
    site.fail(site.nodes)
    site.ledger = Ledger()
    assert (site.trickle(site.nodes), site.last.news, site.held) == ([], [], site.nodes)


def test_the_later_of_a_report_and_its_recovery_counts():
    site = Site(4)
    site.fail(site.nodes)
    first, second = ({"node": node, "fault": "alert/Wrong/x"} for node in site.nodes[:2])
    site.send(NodeRecovered(**first), NodeFailed(**first), NodeFailed(**second), NodeRecovered(**second))
    assert site.held == [site.nodes[0], *site.nodes[2:]]


def test_a_recovery_takes_a_held_report_back():
    site = Site(4)
    site.fail(site.nodes)
    site.send(*(NodeRecovered(node=node, fault="alert/Wrong/x") for node in site.nodes[1:]))
    assert site.held == site.nodes[:1]


@pytest.mark.parametrize("ruling", ["dropped", "confirmed"])
def test_a_ruling_holds_for_copies_and_not_for_the_next_occurrence(ruling):
    site = Site(4)
    site.fail(site.nodes)
    site.rule(ruling)
    assert (site.fail(site.nodes), site.held) == (site.nodes if ruling == "confirmed" else [], [])
    assert site.fail(site.nodes[:1], id="2") == site.nodes[:1]
    assert site.fail(site.nodes, id="3") == []


def test_a_standing_source_takes_back_only_its_own_reports():
    site = Site(4)
    site.fail(site.nodes, "Condition", id=None, standing=True)
    site.rule("dropped")
    site.fail(site.nodes)
    assert site.fail(site.nodes[1:], "Condition", id=None, standing=True) == []
    assert site.fail(site.nodes[:2], "Condition", id=None, standing=True) == site.nodes[:1]
    assert site.held == site.nodes


def test_nodes_that_are_unknown_or_down_already_do_not_count():
    ghosts = [f"ghost{n}" for n in range(50)]
    assert Site(2).fail(ghosts) == ghosts


def test_without_a_scheduler_the_last_known_size_is_the_limit():
    site = Site(10)
    site.trickle(site.nodes[:1])
    site.blind = True
    assert site.trickle(site.nodes) == site.nodes[:36]


def test_a_share_of_100_holds_nothing():
    site = Site(4, share_percent=100)
    site.blind = True
    assert site.fail(site.nodes) == site.nodes
