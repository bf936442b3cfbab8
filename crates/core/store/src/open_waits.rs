//! The waits that threads are still in. Without them, a thread that blocked before a snapshot's
//! first event would be missing from it, though that is often the thread to look at.

use rustc_hash::FxHashMap;
use stackloom_model::*;

#[derive(Clone, Default)]
pub struct OpenWaits {
    /// By tid, each with whether its ids are those of `carried` and not the present generation's.
    waits: FxHashMap<u32, (Event, bool)>,
    carried: Tables,
}

impl OpenWaits {
    #[inline]
    pub fn absorb(&mut self, event: &Event, tables: &Tables) {
        let mut end = |thread: ThreadId| _ = self.waits.remove(&tables[thread].tid);
        let kind = match event.kind {
            Kind::Switch { from, to, state, reason, gil, task, .. } => {
                end(to);
                if state != State::Blocked || from.is_none() || from != event.thread {
                    return;
                }
                Kind::Waiting { state, reason, gil, task }
            }
            Kind::Waiting { .. } => event.kind,
            Kind::Wake { target, .. } => return end(target),
            Kind::Sample { .. } | Kind::ThreadEnd | Kind::ProcessEnd { .. } => {
                return end(event.thread);
            }
            _ => return,
        };
        let Event { time, thread, stack, .. } = *event;
        let wait = Event { time, thread, stack, kind, ..Event::default() };
        self.waits.insert(tables[thread].tid, (wait, false));
    }

    /// `tables` are those of the generation that ends.
    pub fn start_generation(&mut self, tables: &Tables) {
        let mut names = Interner::default();
        let waits = self.translated(tables, &mut names);
        self.waits = waits.into_iter().map(|wait| (names[wait.thread].tid, (wait, true))).collect();
        self.carried = names.into_tables();
    }

    pub fn restate(&self, tables: &Tables, start: Nanos, out: &mut Collector) {
        for wait in self.translated(tables, &mut out.names) {
            let event_type = out.names.event_type(EventType::new("System", "Waiting"));
            out.push(Event { time: wait.time.max(start), event_type, ..wait });
        }
    }

    fn translated(&self, tables: &Tables, names: &mut Interner) -> Vec<Event> {
        let (mut present, mut earlier) = (Translator::default(), Translator::default());
        let waits = self.waits.values().copied().map(|(mut wait, is_carried)| {
            match is_carried {
                true => earlier.event(&mut wait, &self.carried, names),
                false => present.event(&mut wait, tables, names),
            }
            wait
        });
        waits.collect()
    }

    pub fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }
}
