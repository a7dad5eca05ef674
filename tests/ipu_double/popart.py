import enum


class AccumulateOuterFragmentSchedule(enum.IntEnum):
    Scheduler, Serial, OverlapCycleOptimized, OverlapMemoryOptimized = range(4)
