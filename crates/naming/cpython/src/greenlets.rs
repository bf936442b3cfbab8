//! Finds the suspended greenlets, such as gevent's.
//!
//! Nothing lists them, so they are sought among the garbage collector's objects: mostly among the
//! newest, and a little at a time among the rest. greenlet's structs change between its releases.
//! Only the public one is assumed, and where it keeps a frame is learned from the first one seen.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;
use stackloom_model::Task;

use crate::classes::{Class, Classes};
use crate::frames::Walker;
use crate::gc::Generations;
use crate::heap::{Global, Heap, MAX_ITEMS};
use crate::throttle::Throttle;
use crate::{ABSENT, Memory, PythonFrame, RawTask};

/// In `PyGreenlet`, after the weak references and the dictionary, the pointer to its C++ object.
const STATE_SLOT: u32 = 2;
const MAX_STATE_BYTES: u32 = 256;

/// One search goes back this far from the new end of each generation, or until it has met
/// `FAMILIAR_RUN` objects in an order that it has seen before.
const NEWEST_OBJECTS: usize = 4096;
const FAMILIAR_RUN: usize = 16;
const MAX_FAMILIAR: usize = 1 << 15;
/// It then goes on by this many objects in its tour of all of them.
const TOUR_OBJECTS: usize = 64;
/// The first tour finds the greenlets that are older than the recording, and so goes faster.
const FIRST_TOUR_OBJECTS: usize = 1 << 12;
const FIRST_TOUR_PAUSE: Duration = Duration::from_millis(20);
/// Greenlets that nobody seeks for longer get buried under newer objects.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const OBJECTS_AT_START: usize = 1 << 20;
const WHOLE_HEAP_OBJECTS: usize = 1 << 24;
/// Libraries import greenlet in programs that never use it. Those are searched this seldom.
const UNUSED_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Greenlets {
    runtime: u64,
    greenlet_module: Global,
    gevent_module: Global,
    classes: Classes,
    /// Where greenlets have been. A new one often takes an old one's address.
    known: BTreeSet<u64>,
    top_frame_offset: Option<u32>,
    /// Neighbours that have been seen at the new end of a generation.
    familiar: FxHashSet<(u64, u64)>,
    search: Throttle,
    tour: Tour,
}

#[derive(Default)]
struct Tour {
    /// The number of lists that have been gone through, over all tours.
    lists: usize,
    /// The link that was reached in the next list.
    link: Option<u64>,
}

impl Greenlets {
    pub fn new(runtime: u64) -> Self {
        Self { runtime, ..Self::default() }
    }

    pub fn search_whole_heap<M: Memory>(&mut self, heap: &Heap<M>) {
        if self.is_imported(heap) {
            self.search(heap, WHOLE_HEAP_OBJECTS);
        }
    }

    pub fn search_at_start<M: Memory>(&mut self, heap: &Heap<M>) {
        if self.has_gevent(heap) {
            self.search(heap, OBJECTS_AT_START);
        }
    }

    /// Each with its frames, leaf first. An event loop's own greenlet is left out.
    pub fn suspended<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
    ) -> Vec<(Arc<RawTask>, Vec<PythonFrame>)> {
        if !self.is_imported(heap) {
            // No greenlet is older than now, so the first tour has nothing to find.
            self.tour.lists = Generations::COUNT;
            return Vec::new();
        }
        self.search_if_due(heap);
        let mut known = std::mem::take(&mut self.known);
        known.retain(|&object| self.classes.of(heap, object) == Class::Greenlet);
        let suspended = known.iter().filter_map(|&greenlet| {
            let frames = walker.suspended_stack(heap, self.top_frame(heap, greenlet)?)?;
            let root = frames.last().filter(|root| !walker.is_greenlet_hub(root.code))?;
            let task = RawTask {
                name: Task::greenlet_name(root.address),
                coroutine: Some(root.code),
                greenlet_root: Some(root.address),
                ..RawTask::default()
            };
            Some((Arc::new(task), frames))
        });
        let suspended = suspended.collect();
        self.known = known;
        suspended
    }

    fn is_imported<M: Memory>(&mut self, heap: &Heap<M>) -> bool {
        self.greenlet_module.get(heap, self.runtime, "greenlet._greenlet", &["greenlet"]).is_some()
    }

    fn has_gevent<M: Memory>(&mut self, heap: &Heap<M>) -> bool {
        self.gevent_module.get(heap, self.runtime, "gevent", &["__name__"]).is_some()
    }

    fn search_if_due<M: Memory>(&mut self, heap: &Heap<M>) {
        let Some(start) = self.search.begin() else { return };
        let is_first_tour = self.tour.lists < Generations::COUNT;
        self.search(heap, if is_first_tour { FIRST_TOUR_OBJECTS } else { TOUR_OBJECTS });
        let is_used = self.top_frame_offset.is_some() || self.has_gevent(heap);
        match (is_used, is_first_tour) {
            (true, true) => self.search.pause(FIRST_TOUR_PAUSE),
            (true, false) => self.search.end_within(start, LONGEST_PAUSE),
            (false, _) => self.search.pause(UNUSED_PAUSE),
        }
    }

    fn search<M: Memory>(&mut self, heap: &Heap<M>, mut tour_objects: usize) -> Option<()> {
        let generations = Generations::of(heap, heap.interpreters(self.runtime).last()?)?;
        for &head in &generations.heads[..Generations::COUNT - 1] {
            self.search_newest(heap, &generations, head);
        }
        for _ in 0..Generations::COUNT {
            let head = generations.heads[self.tour.lists % Generations::COUNT];
            for link in generations.links_before(heap, self.tour.link.take().unwrap_or(head)) {
                self.note(heap, link);
                tour_objects -= 1;
                if tour_objects == 0 {
                    self.tour.link = Some(link);
                    return Some(());
                }
            }
            self.tour.lists += 1;
        }
        Some(())
    }

    fn search_newest<M: Memory>(&mut self, heap: &Heap<M>, generations: &Generations, head: u64) {
        if self.familiar.len() > MAX_FAMILIAR {
            self.familiar.clear();
        }
        let mut newer = head;
        let mut run = 0;
        for link in generations.links_before(heap, head).take(NEWEST_OBJECTS) {
            self.note(heap, link);
            run = if self.familiar.insert((link, newer)) { 0 } else { run + 1 };
            if run == FAMILIAR_RUN {
                break;
            }
            newer = link;
        }
    }

    fn note<M: Memory>(&mut self, heap: &Heap<M>, link: u64) {
        let object = Generations::object(link);
        if self.classes.of(heap, object) == Class::Greenlet && self.known.len() < MAX_ITEMS as usize
        {
            self.known.insert(object);
        }
    }

    /// A greenlet holds its innermost frame only while it is suspended.
    fn top_frame<M: Memory>(&mut self, heap: &Heap<M>, greenlet: u64) -> Option<u64> {
        let state = heap.slot(greenlet, STATE_SLOT)?;
        let mut frame_at = |offset| {
            heap.pointer(state, offset).filter(|&it| self.classes.of(heap, it) == Class::Frame)
        };
        if self.top_frame_offset.is_none() {
            let mut offsets = (0..MAX_STATE_BYTES).step_by(8);
            self.top_frame_offset = offsets.find(|&offset| frame_at(offset).is_some());
        }
        let object = frame_at(self.top_frame_offset?)?;
        match heap.objects.frame_object_frame {
            ABSENT => Some(object),
            offset => heap.pointer(object, offset),
        }
    }
}
