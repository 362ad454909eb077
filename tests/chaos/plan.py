"""Which faults there are, how often each strikes, and which may overlap."""

# It comes first and alone, since the other faults start processes of this release.
UPGRADE = {"rolling_upgrade": 10**9}
# Lanes run side by side, so faults overlap. The number is how many runs go to one such fault.
LANES = [
    {
        "freeze_worker_past_lease": 400,
        "cut_worker_from_postgres": 2000,
        "cut_worker_from_redis": 2000,
    },
    {"kill_worker": 150, "terminate_worker": 400, "freeze_worker_briefly": 300},
    {"kill_web": 300, "terminate_web": 600},
    {"flush_redis": 200, "restart_redis": 400},
    {
        "restart_postgres": 600,
        "kill_postgres": 600,
        "fail_over": 1500,
        "restore_dump": 5000,
        "fill_disk": 2000,
    },
    {"lose_provider_replies": 80},
]
EVERY = {kind: runs for lane in (UPGRADE, *LANES) for kind, runs in lane.items()}
# What `--without` can take away from the product. See `graphs.py`.
GUARDS = [
    "fence",
    "eras",
    "derived-keys",
    "hold",
    "waiting-for-disk",
    "asking-for-ends",
    "old-orders",
]


def wanted_faults(runs, kinds):
    return {kind: max(1, runs // EVERY[kind]) for kind in kinds}
