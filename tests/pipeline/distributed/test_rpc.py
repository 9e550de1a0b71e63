import pytest

from pipeline.distributed.rpc import CallMessage, iter_tree_parents


@pytest.mark.parametrize("count", [1, 8, 9, 32, 584])
def test_tree_delivers_each_payload_once(count):
    links = dict(iter_tree_parents(range(count), 8))
    level = CallMessage(range(count), [b"%d" % shard for shard in range(count)], None).split_for_children()
    reached, depth = {}, 0
    assert len(level) <= 8
    while level:
        depth += 1
        children = {message.shards[0]: message.split_for_children(skip=1) for message in level}
        reached |= {message.shards[0]: int(message.shard_payloads[0]) for message in level}
        assert all([part.shards[0] for part in parts] == links.get(shard, []) for shard, parts in children.items())
        level = [part for parts in children.values() for part in parts]
    assert reached == {shard: shard for shard in range(count)}
    assert depth <= 3
