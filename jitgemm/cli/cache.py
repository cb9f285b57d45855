"""List, verify, prune and clear the kernel cache, or carry it to another machine."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jitgemm import settings
from jitgemm.cli import output
from jitgemm.jit.cache import pruning
from jitgemm.jit.cache.bundle import export_bundle, import_bundle
from jitgemm.jit.cache.folder import Folder, cache_roots, warn_of_missing, writable_folder
from jitgemm.jit.cache.kinds import KERNELS, KINDS, TUNED, Surveyed, survey
from jitgemm.settings import cache_root
from jitgemm.text import clipped, counted, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="action")

    def add(name: str, action: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        # With a default, this would undo a --json that came before the action.
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON instead of text"
        )
        command.set_defaults(action=action)
        return command

    output.add_listing_flags(add("ls", _ls, "List the entries of every layer."))
    verify = add("verify", _verify, "Check every layer's kernels, tuning results and verdicts. Exits 1 if one is bad.")
    verify.add_argument("--delete", action="store_true", help="delete damaged entries from the writable folder")
    prune = add("prune", _prune, "Delete the least recently used entries beyond the limit, and stale drafts.")
    prune.add_argument("--limit", metavar="SIZE", help="such as 500MB (default: JITGEMM_CACHE_LIMIT)")
    clear = add("clear", _clear, "Delete every entry of the writable folder, and stale drafts.")
    clear.add_argument("--tuned", action="store_true", help="delete its tuning results too")
    for command in (prune, clear):
        command.add_argument("--dry-run", action="store_true", help="report, and delete nothing")
    for command in (
        add("export", _export, "Write the entries of every layer to a bundle."),
        add("import", _import, "Verify a bundle and add it to the writable folder."),
    ):
        command.add_argument("bundle", type=Path, metavar="FILE", help="a ZIP file, such as kernels.zip")


def run(arguments: argparse.Namespace) -> int:
    return int(arguments.action(arguments))


def _ls(arguments: argparse.Namespace) -> int:
    surveys = {root: list(survey(root)) for root in _roots()}
    listed = output.listed(
        (entry for entries in surveys.values() for entry in sorted(entries, key=_row)), _row, arguments
    )
    if arguments.json:
        output.print_json(list(map(_facts, listed)))
        return 0
    for root, entries in surveys.items():
        size = format_size(sum(entry.size for entry in entries))
        rows = [_row(entry) for entry in listed if entry.root == root]
        heading = f"{root}{' (read-only)' * (root != cache_root())}: {counted(len(entries), 'kernel')}, {size}"
        print(output.printable_lines(heading + f"; {len(rows):,} listed" * (len(rows) < len(entries))))
        if rows:
            columns = ("Kernel", "N", "K", "Arch", "NVRTC", "Size", "Last used", "Key")
            output.print_table(columns, rows, numeric=[1, 2, 5])
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    roots = _roots()
    by_kind = {kind.label: [entry for root in roots for entry in survey(root, kind)] for kind in KINDS}
    counts = {label: len(entries) for label, entries in by_kind.items()}
    bad = [entry for entries in by_kind.values() for entry in entries if entry.status != "ok"]
    deleted = []
    if arguments.delete and (root := cache_root()):
        damaged = (entry for entry in bad if entry.status == "damaged" and entry.root == root)
        deleted = [entry for entry in damaged if pruning.is_behind_no_link(root, entry.name)]
        for entry in deleted:
            pruning.remove(root, entry.name)
    facts = counts | {"ok": sum(counts.values()) - len(bad), "deleted": len(deleted)}
    lines = [f"{entry.root / entry.name} is {entry.status}: {entry.reason}" for entry in bad]
    lines.append(f"{_contents(counts)}: {facts['ok']:,} ok, {len(bad):,} bad, {len(deleted):,} deleted")
    _report(arguments, facts | {"bad": [_facts(entry) for entry in bad]}, "\n".join(lines))
    return int(len(bad) > len(deleted))


def _prune(arguments: argparse.Namespace) -> int:
    most = settings.cache_limit() if arguments.limit is None else settings.parse_limit("--limit", arguments.limit)
    return _report_pruned(arguments, pruning.prune(writable_folder().root, most, dry_run=arguments.dry_run))


def _clear(arguments: argparse.Namespace) -> int:
    root = writable_folder().root
    names = TUNED.names_in(Folder(root)) if arguments.tuned else []
    results = [name for name in names if pruning.is_behind_no_link(root, name)]
    for name in [] if arguments.dry_run else results:
        pruning.remove(root, name)
    pruned = pruning.clear(root, dry_run=arguments.dry_run)
    return _report_pruned(arguments, pruned, len(results) if arguments.tuned else None)


def _export(arguments: argparse.Namespace) -> int:
    counts, size, skipped = export_bundle(_roots(), arguments.bundle)
    _complain(f"left out {reason}" for reason in skipped)
    text = f"wrote {_contents(counts)} to {arguments.bundle} ({format_size(size)})"
    _report(arguments, counts | {"bytes": size, "skipped": len(skipped)}, text)
    return 0


def _import(arguments: argparse.Namespace) -> int:
    root = writable_folder().root
    counts, added, present = import_bundle(arguments.bundle, root)
    text = f"{_contents(counts)} in {arguments.bundle}: {added:,} added to {root}, {present:,} present"
    _report(arguments, counts | {"added": added, "present": present}, text)
    return 0


def _contents(counts: dict[str, int]) -> str:
    return " and ".join(
        counted(counts[kind.label], kind.noun) for kind in KINDS if counts[kind.label] or kind is KERNELS
    )


def _roots() -> list[Path]:
    warn_of_missing()
    return cache_roots() or [writable_folder().root]


def _facts(entry: Surveyed) -> dict[str, Any]:
    return {
        "key": entry.key,
        "nvrtc": entry.nvrtc,
        "path": str(entry.root / entry.name),
        "read_only": entry.root != cache_root(),
        "bytes": entry.size,
        "last_used": entry.last_used,
        "status": entry.status,
        "reason": entry.reason,
        "about": entry.about,
    }


def _row(entry: Surveyed) -> tuple[str, ...]:
    about = entry.about or {}
    problem = about["problem"] if isinstance(about.get("problem"), dict) else {}
    values = (about.get("name"), problem.get("n"), problem.get("k"), about.get("arch"))
    name, n, k, arch = (clipped(str(value or "")) for value in values)
    used = "" if entry.last_used is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return name or f"({entry.status})", n, k, arch, entry.nvrtc, format_size(entry.size), used, entry.key


def _report_pruned(arguments: argparse.Namespace, pruned: pruning.Pruned, results: int | None = None) -> int:
    _complain(pruned.failures)
    freed, left = pruning.total_size(pruned.removed), pruning.total_size(pruned.kept)
    facts = {"removed": len(pruned.removed), "removed_bytes": freed, "kept": len(pruned.kept), "kept_bytes": left}
    text = (
        f"{'would remove' if arguments.dry_run else 'removed'} {counted(len(pruned.removed), 'kernel')} "
        f"({format_size(freed)}) and {counted(pruned.drafts, 'stale draft')} from {cache_root()}, "
        f"leaving {counted(len(pruned.kept), 'kernel')} ({format_size(left)})"
    )
    if results is not None:
        facts["tuned"] = results
        text += f"; also {counted(results, 'tuning result')}"
    _report(arguments, facts | {"drafts": pruned.drafts, "failed": len(pruned.failures)}, text)
    return int(bool(pruned.failures))


def _report(arguments: argparse.Namespace, facts: dict[str, Any], text: str) -> None:
    if arguments.json:
        output.print_json(facts)
    else:
        print(output.printable_lines(text))


def _complain(reasons: Iterable[str]) -> None:
    for reason in reasons:
        print(output.printable_lines(f"jitgemm: {reason}"), file=sys.stderr)
