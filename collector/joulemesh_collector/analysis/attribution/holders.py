"""What a run holds, from its devices and its description."""

from collections.abc import Mapping

from msgspec.structs import replace

from joulemesh_collector.model import stay
from joulemesh_collector.model.holder import Company, Holder, Use
from joulemesh_collector.model.membership import served
from joulemesh_collector.model.run import Run


def holder_of(run: Run) -> Holder:
    """It holds its devices from its first phase's start to its last one's end."""
    members, company = run.members(), run.facts.company or Company(())
    nodes = {n: m.spec.share or 1.0 for n, m in members.items() if m.spec.role in (None, "node")}
    equipment = {}
    for name, behind in served(members.keys() - nodes.keys(), run.system).items():
        share = members[name].spec.share or (1.0 if behind else None)
        equipment[name] = Use(tuple(node for node in behind or nodes if node in nodes), share)
    holder = Holder(
        id=run.id,
        window=run.span,
        nodes=nodes,
        equipment=equipment,
        gpus=run.gpus,
        cpus=run.cpus,
        stays=run.stays,
        inside=company.inside,
        amid=company.amid,
    )
    return with_job_stays(holder, {each.id: each for each in company.others})


def with_job_stays(step: Holder, others: Mapping[str, Holder]) -> Holder:
    """A step holds a node only while its job does, so it is suspended with the job."""
    outers = (others[each] for each in step.inside if each in others)
    job = next((each for each in outers if each.stays and not stay.are_pods(each.stays)), None)
    if job is None or step.stays:
        return step
    stays = [each for each in job.stays if each.node in step.nodes]
    stays += [stay.of_job(node, step.window) for node in step.nodes if node not in job.nodes]
    return replace(step, stays=stay.within(stays, *step.window))
