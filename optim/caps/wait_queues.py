"""FIFO queues of waiting jobs by size class and width class, so that a pass costs the same for any queue length."""

import math

from optim.caps.plan_state import SIZE_CLASS_COUNT, JobState, PlanState
from simcore import linked_list as chains
from simcore.batch.state import Job
from simcore.jit import NONE, jit_kernel

_WIDTH_EXPONENT = 0.75  # below 1, because a wide job that is passed over needs the nodes to drain again


@jit_kernel
def append_job(plan: PlanState, job: Job, index: int) -> None:
    """Classify a job, and append it to the queue of its classes."""
    job_state = plan.job_states[index]
    job_state.width_index = math.frexp(float(job.nodes))[1] - 1  # class k has 2^k to 2^(k+1) - 1 nodes
    job_state.width_share = (job.nodes / plan.node_count) ** _WIDTH_EXPONENT
    size = job.nodes**_WIDTH_EXPONENT * job_state.expected_runtime_s
    job_state.size_index = min(int(math.log2(1 + size)), SIZE_CLASS_COUNT - 1)
    size_class = plan.pools[job.pool].size_classes[job_state.size_index]
    chains.append_item(size_class.queues[job_state.width_index], plan.job_states, index)
    size_class.nonempty_mask |= 1 << job_state.width_index
    plan.pools[job.pool].nonempty_mask |= 1 << job_state.size_index


@jit_kernel
def remove_job(plan: PlanState, job: Job, job_state: JobState) -> None:
    """Remove a job from its queue."""
    size_class = plan.pools[job.pool].size_classes[job_state.size_index]
    queue = size_class.queues[job_state.width_index]
    chains.remove_item(queue, plan.job_states, job_state)
    if queue.first == NONE:
        size_class.nonempty_mask &= ~(1 << job_state.width_index)
        if size_class.nonempty_mask == 0:
            plan.pools[job.pool].nonempty_mask &= ~(1 << job_state.size_index)
