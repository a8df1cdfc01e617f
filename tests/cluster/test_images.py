"""Only the leader's first rank has the tower and the pixels."""

import parity
import tiny_towers
from cluster_harness import Network


def test_images_agree_with_transformers_across_hosts(tmp_path):
    model, expected = tiny_towers.write(tmp_path / "model", "qwen3_5"), parity.reference("qwen3_5_sees")
    with Network(hosts=2) as network, network.group(tmp_path, model, max_step_tokens=16) as group:
        errors, is_same = tiny_towers.errors(group[0], expected, [tiny_towers.question()])
    assert is_same and max(errors) < parity.TOLERANCE
