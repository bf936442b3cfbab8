"""Prints all that perf hands to a handler."""

import perf_trace_context as context


def shown(event):
    # perf 6.1 leaves the third item unset unless the event reads its lost samples.
    event["sample"]["values"] = [(value[0], value[1]) for value in event["sample"]["values"]]
    return event


def process_event(event):
    print(shown(event))


def trace_unhandled(name, current, fields, event):
    common = context.common_pc, context.common_flags, context.common_lock_depth
    print(name, [read(current) for read in common], fields, shown(event))


def printer(name):
    return lambda *arguments: print(name, arguments)


for name in """trace_begin trace_end context_switch throttle unthrottle define_flag_field
    define_flag_value define_symbolic_field define_symbolic_value stat__interval stat__cpu-clock
    stat__faults_u""".split():
    globals()[name] = printer(name)
