"""Retention reaches threads whose state is in the object store."""

import asyncio

from consistency.operations.threads.archiving import archive_thread
from tests.objects.test_archive import DONE, NOW, diary
from tests.retention.test_expiry import age, exists, expire
from tests.support.holds import sql
from tests.support.waiting import wait_for
from tests.versions.deploys import Thread


async def test_archived_thread_is_pruned_once_and_then_erased_with_its_archive(s3, archive):
    thread = Thread(diary())
    for n in (1, 2):
        await thread.run({"n": n})
    assert await archive_thread(age(thread).key, NOW)

    assert await expire(thread, history_days=1) == {"histories": 1}
    assert await thread.values() == DONE
    ours = "SELECT 1 FROM consistency_archive WHERE id = %s"
    assert await archive_thread(thread.key, NOW)
    name = thread.row.archive
    assert await expire(thread, history_days=1) == {} and thread.row.archive == name

    assert await expire(thread, thread_days=1) == {"threads": 1}
    await asyncio.to_thread(wait_for, lambda: not sql(ours, name))
    assert not exists(thread)
    assert not [key for key in s3.objects(archive) if str(name) in key]
