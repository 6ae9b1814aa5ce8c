"""`dali-pipelines index`."""

from dali_pipelines.cli.common.indexing import index_shards
from dali_pipelines.cli.common.output import say, show_json
from python_ops.errors import Mismatch, blame, redact
from python_ops.storage.files import Storage, default_storage
from python_ops.storage.paths import absolute, base_name, expand
from python_ops.storage.tar.members import TAR_SUFFIXES


def run(given: str, index_dir: str | None, encoding: str, as_json: bool) -> bool:
    storage = default_storage(encoding, index_dir and absolute(index_dir))
    outcomes = index_shards(storage, _shards(storage, given))
    problems = [outcome.problem for outcome in outcomes if outcome.problem]
    done, reused = sum(bool(o.summary) for o in outcomes), sum(o.reused for o in outcomes)
    if as_json:
        show_json({"shards": done, "reused": reused, "problems": problems})
        return not problems
    for problem in problems:
        say(problem, "red")
    say(
        f"Indexed {done} of {len(outcomes)} shards." + f" {reused} were done before." * bool(reused)
    )
    if storage.index_dir:
        say(f"Give the loader index_dir={redact(storage.index_dir)!r}.")
    return not problems


def _shards(storage: Storage, given: str) -> list[str]:
    shards: list[str] = []
    for path in expand("SHARDS", given):
        with blame(path):
            files = [path] if _is_tar(path) else storage.list_files(path)
        shards += filter(_is_tar, files)
    if not shards:
        raise Mismatch(given, "", "is no tar shard, and no folder that has any")
    return list(dict.fromkeys(shards))


def _is_tar(path: str) -> bool:
    return base_name(path).lower().endswith(TAR_SUFFIXES)
