"""What must be fetched or computed anew before a task that has failed may run again, since it may have changed it."""

from typing import Any

from gpuflow.tasks import describe

#: As `distributed` names them. No task can change such a result.
_IMMUTABLE_TYPES = frozenset({"NoneType", "bool", "bytes", "complex", "float", "int", "str"})


def results_to_renew(ts: Any, address: str) -> list[Any] | None:
    """Those that the task would go without if its worker were lost. None if it could not then run again."""
    if address.startswith("inproc") or _reads_only_once(ts):  # nothing was copied, so its arguments are the user's own
        return None
    renewed, seen, pending = [], set(), list(ts.dependencies)
    while pending:
        if (result := pending.pop()) in seen:
            continue
        seen.add(result)
        holders = {ws.address for ws in result.who_has or ()}
        if holders and (result.actor or str(result.type).removeprefix("builtins.") in _IMMUTABLE_TYPES):
            continue
        if address in holders:
            renewed.append(result)
        if holders <= {address} and result.state in ("memory", "released"):
            if not _can_run_again(result):
                return None
            pending += result.dependencies
    return renewed


def _can_run_again(ts: Any) -> bool:
    if ts.run_spec is None or ts.has_lost_dependencies or _reads_only_once(ts):
        return False
    return describe(ts.run_spec, {each.key: max(each.nbytes, 0) for each in ts.dependencies}).restartable is not False


def _reads_only_once(ts: Any) -> bool:
    """A P2P shuffle that is kept in memory forgets each part as it is read."""
    return any(getattr(getattr(each.run_spec, "spec", None), "disk", True) is False for each in ts.dependencies)
