import pytest

from dibs import InvalidState, TaskNotFound


def test_delete_removes_one_final_task_and_refuses_any_other(client):
    parent = client.enqueue("parent")
    child = client.enqueue("child", after=parent)
    with pytest.raises(InvalidState, match="has not ended"):
        client.delete(parent)
    client.complete(parent, client.claim().token)
    with pytest.raises(InvalidState, match="may still need it"):
        client.delete(parent)
    client.complete(child, client.claim().token)
    client.delete(child)
    assert [task is None for task in client.get_many([parent, child])] == [False, True]
    with pytest.raises(TaskNotFound):
        client.delete(child)
