import asyncio

import pytest

from crucible.supervisor.write_queue import WriteQueue


async def test_writes_complete_in_order_after_caller_is_cancelled():
    queue, values, unblocked = WriteQueue(), [], asyncio.Event()

    async def append_value(value, *, is_blocked=False):
        if is_blocked:
            await unblocked.wait()
        values.append(value)

    caller = asyncio.create_task(queue.run_write(append_value(1, is_blocked=True)))
    await asyncio.sleep(0)
    queue.submit_write(append_value(2))
    caller.cancel()
    await asyncio.wait([caller])
    assert values == []
    unblocked.set()
    await queue.flush()
    assert values == [1, 2] and queue.is_empty


async def test_flush_raises_write_error_once_and_later_writes_still_run():
    async def fail_write():
        raise OSError("disk full")

    queue, later_write = WriteQueue(), asyncio.sleep(0)
    queue.submit_write(fail_write())
    queue.submit_write(later_write)
    with pytest.raises(OSError, match="disk full"):
        await queue.flush()
    assert later_write.cr_frame is None
    await queue.flush()
