//! Release 0.1.0 named a range's task in a field of its first mark, and not in the mark itself.

use stackloom_model::{Event, Fields, Interner, Kind, Phase, Task, TaskId};

const FIELD: &str = "AsyncioTask";

/// The name of the task that began a range with `event`, if only its fields have that.
fn task_name(event: &Event, bytes: &[u8]) -> Option<String> {
    let Kind::Mark { phase: Phase::Begin, task: TaskId::NONE, .. } = event.kind else {
        return None;
    };
    Fields::tagged(event.payload.of(bytes)).get(FIELD)?.as_str().map(str::to_owned)
}

/// `bytes` ends with the payloads of `events`, which begin at `first_byte`.
pub fn are_among(events: &[Event], bytes: &[u8], first_byte: usize) -> bool {
    memchr::memmem::find(&bytes[first_byte..], FIELD.as_bytes()).is_some()
        && events.iter().any(|event| task_name(event, bytes).is_some())
}

pub fn move_into_marks(events: &mut [Event], bytes: &[u8], names: &mut Interner) {
    for event in events {
        if let Some(name) = task_name(event, bytes)
            && let Kind::Mark { task, .. } = &mut event.kind
        {
            let name = names.string(&name);
            *task = names.intern(Task { name, ..Task::default() });
        }
    }
}
