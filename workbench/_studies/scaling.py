"""The same schedule at another final sparsity."""

from workbench._pruning.schedules import Piecewise, Schedule


def scaled(schedule: Schedule, final_sparsity: float) -> Schedule:
    """Keep the schedule's steps, and its other sparsities in proportion to the final one."""

    def in_proportion(sparsity: float) -> float:
        if sparsity == schedule.final_sparsity:
            return final_sparsity
        return min(final_sparsity, round(sparsity / schedule.final_sparsity * final_sparsity, 12))

    if isinstance(schedule, Piecewise):
        return Piecewise({step: in_proportion(sparsity) for step, sparsity in schedule.points.items()})
    if initial_sparsity := getattr(schedule, "initial_sparsity", 0.0):
        return schedule.replace(final_sparsity=final_sparsity, initial_sparsity=in_proportion(initial_sparsity))
    return schedule.replace(final_sparsity=final_sparsity)
