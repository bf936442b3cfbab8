//! Names the files that threads block on.

use rustc_hash::FxHashSet;
use stackloom_model::{Collector, Event, EventType, Kind, PerGeneration, ThreadId};

use super::records::{Head, path_form, text};
use super::requests::REQUESTS_PROVIDER;

/// A program can go through millions of files, each of which would stay in a reader's memory.
const MAX_NAMES: usize = 16 << 10;
const OTHER: &str = "[other files]";

#[derive(Default)]
pub struct BlockedFiles {
    paths: PerGeneration<FxHashSet<String>>,
}

impl BlockedFiles {
    pub fn push(&mut self, head: &Head, body: &[u8], thread: ThreadId, out: &mut Collector) {
        let path = path_of(head.detail, body);
        if path.is_empty() {
            return;
        }
        let paths = self.paths.get(&out.names);
        let has_room = paths.len() < MAX_NAMES || paths.contains(&path);
        let name = out.names.string(if has_room { &path } else { OTHER });
        paths.extend(has_room.then_some(path));
        let event_type = out.names.event_type(EventType::new(REQUESTS_PROVIDER, "BlockedOnFile"));
        let kind = Kind::WaitTarget { name };
        out.push(Event { time: head.time, thread, event_type, kind, ..Event::default() });
    }
}

fn path_of(form: u8, body: &[u8]) -> String {
    if form == path_form::AS_GIVEN {
        return text(body).into();
    }
    let mut path = String::from(if form == path_form::LEAF_FIRST { "" } else { "…" });
    for name in body.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        path.extend(["/", &text(name)]);
    }
    path
}
