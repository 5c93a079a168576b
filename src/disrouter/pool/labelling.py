"""The label stage: how often a member answers each training row rightly."""

from disrouter.measure import Measure
from disrouter.pool.member import PoolMember
from disrouter.progress import log
from disrouter.routers.factory import Needs
from disrouter.training.labels import sample_labels


def label(member: PoolMember, needs: Needs) -> None:
    """Samples the member's labels, if an agent or a router learns from them."""
    agents = member.lineage(needs.agents)
    if needs.labels or any(member.trains(a) or member.learns_from_words(a) for a in agents):
        labelled = sample_labels(member.labeller, member.splits.train, member.settings)
        member.labels, member.label_summary = labelled
        if member.label_summary:
            measure = Measure.of(member.settings.reference)
            log.info("%s: %s", member.name, measure.word(str(member.label_summary)))
