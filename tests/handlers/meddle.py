"""Keeps and changes parts of its events at random, and prints what it sees."""

import json
import pickle
import random

chance = random.Random(1)
kept = []


def containers(value):
    if isinstance(value, (dict, list)):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def text(value):
    def plain(item):
        if isinstance(item, tuple):
            return [item[0], item[1]]
        if isinstance(item, dict):
            return {key: plain(part) for key, part in item.items()}
        return [plain(part) for part in item] if isinstance(item, list) else item

    return json.dumps(pickle.loads(pickle.dumps(plain(value))), default=repr)


def process_event(event):
    parts = list(containers(event))
    print(
        text(event), len(parts), len(set(map(id, parts))), {type(part) for part in parts} - {dict}
    )
    part, action = chance.choice(parts), chance.randrange(8)
    if action == 0:
        kept.append(part)
    elif action == 1:
        part.clear()
    elif action == 2:
        part.update(extra=1) if isinstance(part, dict) else part.append(1)
    elif action == 3 and part:
        part[chance.choice(list(part)) if isinstance(part, dict) else 0] = None
    elif action == 4:
        kept.append(event)


def trace_end():
    for part in kept:
        print(text(part))
