"""How each rule removes its rows. The caller has locked their threads, and found the rows due."""

from consistency.effects import updates as effect_updates
from consistency.operations.threads.erasing import erase_mentions, erase_thread
from consistency.records.runs import updates as run_updates
from consistency.records.threads import updates as thread_updates
from consistency.storage.checkpoints import deleting

ACTOR = "retention"


async def erase_threads(ids: list[int]) -> None:
    for thread in ids:
        await erase_thread(thread, ACTOR)


async def prune_threads(ids: list[int]) -> None:
    for thread in ids:
        await deleting.keep_latest(await thread_updates.set_pruned(thread), is_at_rest=True)


async def delete_effects(ids: list[int]) -> None:
    await erase_mentions(await effect_updates.delete_effects(ids))


async def delete_runs(ids: list[int]) -> None:
    await erase_mentions(await run_updates.delete_runs(ids))
