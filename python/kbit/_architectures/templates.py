"""Condenses facts about many module paths into a few templates, in which # is any number."""

import re
from collections import defaultdict

NUMBER = re.compile(r"(?<![^._])\d+(?![^.])")


def template(path: str, count: int = 0) -> str:
    """With `count`, only that many numbers are replaced."""
    return NUMBER.sub("#", path, count=count)


def endings(path: str) -> list[str]:
    """Shortest first, from that with two names."""
    parts = path.split(".")
    named = [i for i, part in enumerate(parts) if not part.isdigit()]
    return [".".join(parts[i:]) for i in reversed(named[1:-1])] + [path]


def condense_kinds(kinds: dict[str, str]) -> dict[str, str]:
    """For each kind, the shortest endings that tell its paths from all the others."""
    found = defaultdict(set)
    for path, kind in kinds.items():
        parts = path.split(".")
        for ending in (".".join(parts[i:]) for i in range(len(parts))):
            found[ending].add(kind)
            found[template(ending)].add(kind)
    words = defaultdict(set)
    for path, kind in kinds.items():
        candidates = [*map(template, endings(path)), *endings(path)]
        words[kind].add(next((word for word in candidates if len(found[word]) == 1), path))
    return {kind: " ".join(sorted(words[kind])) for kind in sorted(words)}


def apply_rule(stored: str, loaded: str, path: str) -> str | None:
    match = re.match(re.escape(stored).replace("\\#", r"(\d+)") + r"(?=\.|$)", path)
    if not match:
        return None
    return (loaded.replace("#", "{}").format(*match.groups()) + path[match.end() :]).lstrip(".")


def candidate_rules(stored: str, loaded: str) -> list[tuple[str, str]]:
    """The changes of a path's start that turn one into the other, the most general first."""
    old, new = stored.split("."), loaded.split(".")
    shared = 0
    while shared < min(len(old) - 1, len(new)) and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    rules = []
    for kept in range(shared, -1, -1):
        start, changed = ".".join(old[: len(old) - kept]), ".".join(new[: len(new) - kept])
        for count in range(len(NUMBER.findall(start)), 0, -1):
            rules.append((template(start, count), template(changed, count)))
        rules.append((start, changed))
    # Only some layers were sampled, so a rule spells out as few numbers as it can.
    rules.sort(key=lambda rule: len(NUMBER.findall(rule[0])))
    return [rule for rule in rules if apply_rule(*rule, stored) == loaded]


def condense_renames(renames: dict[str, str], prefix: str) -> dict[str, str]:
    """Rules of which the longest that matches gives a stored path's loaded one."""
    rules: dict[str, str] = {}

    def is_right(stored: str, loaded: str) -> bool:
        for start in sorted(rules, key=lambda start: -start.count(".")):
            if (result := apply_rule(start, rules[start], stored)) is not None:
                return result == loaded
        return loaded in (stored, f"{prefix}.{stored}", stored.removeprefix(f"{prefix}."))

    def fits_all(rule: tuple[str, str], depth: int | None = None) -> bool:
        return all(
            apply_rule(*rule, stored) in (None, loaded)
            for stored, loaded in renames.items()
            if stored.startswith(rule[0].partition("#")[0]) and depth in (None, stored.count("."))
        )

    # Parents come first, so that a child can overrule its parent's rule.
    for stored, loaded in sorted(renames.items(), key=lambda pair: (pair[0].count("."), pair)):
        if is_right(stored, loaded):
            continue
        depth, candidates = stored.count("."), candidate_rules(stored, loaded)
        rule = next(filter(fits_all, candidates), None) or next(
            rule for rule in candidates if rule[0].count(".") == depth and fits_all(rule, depth)
        )
        rules[rule[0]] = rule[1]
    return dict(sorted(rules.items()))
