//! A process's memory, as a list of 32-bit addresses with the words there. All else is zeros.

use std::cell::Cell;
use std::collections::BTreeMap;

use stackloom_cpython::{
    ABSENT, Inspector, Interpreter, Layout, Memory, Objects, Offsets, ThreadClues,
};
use stackloom_model::Cursor;

use crate::input::settings;

/// Objects are this far apart, so that one byte of a pointer says which it means.
const SPACING: u64 = 1 << 24;
const RUNTIME: u64 = SPACING;
const THREAD_ID: u64 = 77;

struct Process {
    words: BTreeMap<u64, u64>,
    /// As in the captures, reads fail after so many bytes; each costs some, however short.
    allowance: Cell<usize>,
}

impl Memory for Process {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.allowance.set(self.allowance.get().checked_sub(into.len() + 256)?);
        let end = address.checked_add(into.len() as u64).filter(|&end| end <= 1 << 32)?;
        let first = Some(address).filter(|&address| address >= 4096)? - 7;
        into.fill(0);
        for (&start, word) in self.words.range(first..end) {
            let inside = (start..).zip(word.to_le_bytes()).filter(|it| (address..end).contains(&it.0));
            inside.for_each(|(at, byte)| into[(at - address) as usize] |= byte);
        }
        Some(())
    }
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, version], rest) = settings(input);
    let mut cursor = Cursor::new(rest);
    let words = std::iter::from_fn(|| Some((cursor.u32()?.into(), cursor.u64()?))).collect();
    let process = &Process { words, allowance: Cell::new(64 << 20) };
    let Some(offsets) = Offsets::released().nth(version.into()) else {
        return Offsets::detect(|_| Some(RUNTIME), process).into_iter().flatten().count();
    };
    let mut inspector = Inspector::new(Interpreter { offsets, runtime: RUNTIME });
    let pointer = (choice % 4 != 3).then_some(THREAD_ID);
    let clues = ThreadClues { pointer, native_id: 7, is_first: choice >= 128, sp: 0 };
    let (mut frames, mut found) = (Vec::new(), 0);
    if let Some(state) = inspector.thread(process, &clues) {
        let walk = inspector.walk(process, state, &mut frames);
        inspector.gil(process, state);
        inspector.step(process, state);
        found += inspector.thread_name(process, state.id).into_iter().count();
        found += walk.coroutine.and_then(|frame| inspector.task_of(process, &frame)).iter().count();
    }
    inspector.find_all_greenlets(process);
    found += inspector.suspended_tasks(process).len();
    for (_, code) in inspector.take_new_code() {
        assert_eq!(code.line(offsets.layout.minor, -2), code.first_line);
        for frame in frames.iter().take(4) {
            code.line(offsets.layout.minor, frame.offset);
        }
    }
    found + frames.len()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(version, Offsets { layout, objects })| {
        let mut heap = Heap { layout, objects, words: BTreeMap::new(), last: RUNTIME };
        heap.add_program();
        let words = heap.words.iter().filter(|word| *word.1 != 0);
        let bytes = words.map(|(&at, word)| [&(at as u32).to_le_bytes()[..], &word.to_le_bytes()].concat());
        [0, version as u8].into_iter().chain(bytes.flatten()).collect()
    };
    Offsets::released().enumerate().map(seed).collect()
}

/// Lays out objects as one version of CPython does.
struct Heap {
    layout: Layout,
    objects: Objects,
    words: BTreeMap<u64, u64>,
    last: u64,
}

impl Heap {
    /// A named thread runs a task, which a suspended one awaits through a future.
    fn add_program(&mut self) {
        let (layout, objects) = (self.layout, self.objects);
        let (code, state, name) = (self.code(), self.object(&[]), self.str("name"));
        let (task_type, coroutine_type) = (self.class("_asyncio.Task"), self.class("coroutine"));
        let [(running, frame), (waiting, _)] = [(); 2].map(|()| {
            let coroutine = self.instance(coroutine_type, &[]);
            let mut frame = coroutine + u64::from(objects.generator_frame);
            if layout.minor <= 10 {
                frame = self.object(&[]);
                self.set(coroutine, &[(objects.generator_frame, frame)]);
            }
            self.set(frame, &[(layout.frame_code, code), (objects.frame_stack_top, 1)]);
            let task = self.instance(task_type, &[]);
            self.set(task, &[(120, name), (128, coroutine), (136, name)]);
            (task, frame)
        });
        let [method, future, function] = ["method", "_asyncio.Future", "function"].map(|name| self.class(name));
        let wake = self.instance(method, &[0, waiting]);
        let relay = self.instance(future, &[0, wake]);
        let cell = self.instance(0, &[relay]);
        let closure = self.instance(0, &[1]);
        self.set(closure, &[(objects.tuple_items, cell)]);
        let callback = self.instance(function, &[]);
        self.set(callback, &[(objects.function_closure, closure)]);
        self.set(running, &[(objects.header + 8, callback)]);

        let modules = self.modules([running, waiting], name);
        if objects.thread_tasks != ABSENT {
            let ring = [state + u64::from(objects.thread_tasks), running + 160, waiting + 160];
            (0..3).for_each(|at| self.set(ring[at], &[(0, ring[(at + 1) % 3])]));
        }
        let top = self.object(&[(layout.frame_code, code), (layout.frame_previous, frame)]);
        let link = match layout.cframe_frame {
            ABSENT => top,
            offset => self.object(&[(offset, top)]),
        };
        let gil = self.object(&[(layout.gil_locked, 1), (layout.gil_last_holder, state)]);
        let interpreter = self.object(&[
            (layout.interpreter_threads, state),
            (layout.interpreter_gil, gil),
            (objects.interpreter_modules, modules),
        ]);
        self.set(state, &[(layout.thread_id, THREAD_ID), (layout.thread_interpreter, interpreter)]);
        self.set(state, &[(layout.thread_frame, link), (objects.thread_running_task, running)]);
        self.set(RUNTIME, &[(layout.runtime_interpreters, interpreter)]);
    }

    fn modules(&mut self, tasks: [u64; 2], thread_name: u64) -> u64 {
        let [first, second] = tasks.map(|task| self.instance(0, &[task]));
        let table = self.object(&[(0, first), (16, second)]);
        let set = self.object(&[(self.objects.set_mask, 1), (self.objects.set_table, table)]);
        let (all, current) = (self.holder(&[("data", set)]), self.dict(&[("loop", tasks[0])]));
        let asyncio = self.holder(&[("_all_tasks", all), ("_current_tasks", current)]);
        let thread = self.holder(&[("_name", thread_name)]);
        let active = self.dict(&[("id", thread)]);
        let threading = self.holder(&[("_active", active)]);
        self.dict(&[("_asyncio", asyncio), ("threading", threading)])
    }

    fn set(&mut self, object: u64, fields: &[(u32, u64)]) {
        let present = fields.iter().filter(|field| field.0 != ABSENT);
        self.words.extend(present.map(|&(offset, word)| (object + u64::from(offset), word)));
    }

    fn object(&mut self, fields: &[(u32, u64)]) -> u64 {
        self.last += SPACING;
        self.set(self.last, fields);
        self.last
    }

    fn with_bytes(&mut self, fields: &[(u32, u64)], offset: u32, bytes: &[u8]) -> u64 {
        let word = |part: &[u8]| part.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let words: Vec<_> = (offset..).step_by(8).zip(bytes.chunks(8).map(word)).collect();
        self.object(&[fields, &words].concat())
    }

    fn class(&mut self, name: &str) -> u64 {
        let name = self.with_bytes(&[], 0, name.as_bytes());
        let Objects { type_name, type_dict_offset, header, .. } = self.objects;
        self.object(&[(type_name, name), (type_dict_offset, header.into())])
    }

    fn instance(&mut self, class: u64, slots: &[u64]) -> u64 {
        let slots = (self.objects.header..).step_by(8).zip(slots.iter().copied());
        self.object(&slots.chain([(self.layout.object_type, class)]).collect::<Vec<_>>())
    }

    fn str(&mut self, text: &str) -> u64 {
        const COMPACT_ASCII: u64 = 0b11001;
        let (layout, class) = (self.layout, if text == "name" { self.class("str") } else { 0 });
        let fields = [
            (layout.object_type, class),
            (layout.str_length, text.len() as u64),
            (layout.str_state, COMPACT_ASCII << layout.str_kind_shift),
        ];
        self.with_bytes(&fields, layout.str_ascii_data, text.as_bytes())
    }

    fn code(&mut self) -> u64 {
        const COROUTINE: u64 = 0x80;
        let (layout, class, name) = (self.layout, self.class("code"), self.str("f"));
        let lines = b"\x02\x01\xe8\x42\x01\xd8\x00\x01";
        let lines = self.with_bytes(&[(layout.bytes_length, 8)], layout.bytes_data, lines);
        let names = [layout.code_name, layout.code_qualname, layout.code_filename];
        let code = self.object(&names.map(|offset| (offset, name)));
        self.set(code, &[(layout.code_flags, COROUTINE), (layout.code_line_table, lines)]);
        self.set(code, &[(layout.object_type, class)]);
        code
    }

    fn dict(&mut self, entries: &[(&str, u64)]) -> u64 {
        let objects = self.objects;
        let keys = self.object(&[(objects.keys_count, entries.len() as u64)]);
        // The entries follow the indices, of which there is one byte or none.
        let first = objects.keys_indices + u32::from(objects.keys_kind != ABSENT);
        for (at, &(key, value)) in (first..).step_by(24).zip(entries) {
            let key = self.str(key);
            self.set(keys, &[(at, THREAD_ID), (at + 8, key), (at + 16, value)]);
        }
        self.object(&[(objects.dict_keys, keys)])
    }

    /// A module, or another object whose first slot is its dictionary.
    fn holder(&mut self, attributes: &[(&str, u64)]) -> u64 {
        let (class, dict) = (self.class(""), self.dict(attributes));
        self.instance(class, &[dict])
    }
}

#[test]
fn a_seed_has_two_frames_a_name_a_running_task_and_two_suspended_ones() {
    let found: Vec<_> = seeds().iter().map(|seed| run(seed)).collect();
    assert_eq!(found, vec![6; Offsets::released().len()]);
}

#[test]
fn a_walk_copies_a_bounded_amount_of_code() {
    let Offsets { layout, objects } = Offsets::released().next().unwrap();
    let mut heap = Heap { layout, objects, words: BTreeMap::new(), last: RUNTIME };
    let (huge_table, mut frame) = (heap.object(&[(layout.bytes_length, 1 << 20)]), 0);
    for _ in 0..30 {
        let code = heap.code();
        heap.set(code, &[(layout.code_line_table, huge_table)]);
        frame = heap.object(&[(layout.frame_code, code), (layout.frame_previous, frame)]);
    }
    let address = heap.object(&[(layout.thread_frame, frame)]);
    let process = Process { words: heap.words, allowance: Cell::new(usize::MAX) };
    let offsets = Offsets { layout, objects };
    let mut inspector = Inspector::new(Interpreter { offsets, runtime: RUNTIME });
    let walks = [(); 2].map(|()| {
        let state = stackloom_cpython::ThreadState { address, id: 0 };
        (inspector.walk(&process, state, &mut Vec::new()).cut, inspector.take_new_code().count())
    });
    assert_eq!(walks, [(true, 16), (false, 14)]);
}
