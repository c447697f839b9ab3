"""An xdist scheduler that keeps a spec's cases on one worker, so that its tables are read once."""

from typing import Any

from xdist.scheduler import LoadScopeScheduling

from pytest_conformal.plugin.discovery import SPEC_SUFFIXES


class SpecScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def remove_node(self, node: Any) -> str | None:
        """Drop the crashed spec's remaining cases: each would run the model and crash again."""
        for is_complete_by_id in self.assigned_work[node].values():
            pending_ids = [key for key, is_complete in is_complete_by_id.items() if not is_complete]
            if pending_ids:
                is_complete_by_id.update(dict.fromkeys(pending_ids, True))
                super().remove_node(node)
                return str(pending_ids[0])
        super().remove_node(node)
        return None

    def _split_scope(self, nodeid: str) -> str:
        path = nodeid.partition("::")[0]
        return path if path.lower().endswith(SPEC_SUFFIXES) else nodeid
