//! A recording in many files, and reading only part of a long one.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use stackloom_model::*;
use stackloom_store::{LoomFiles, PartFiles, Rotation, Writer};

use crate::synthetic::*;

struct Numbered(PathBuf, u32);

impl PartFiles for Numbered {
    fn open(&mut self) -> io::Result<File> {
        self.1 += 1;
        File::create(self.0.join(self.1.to_string()))
    }

    fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_folder_gives_each_event_once_and_each_file_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let files = Numbered(folder.path().into(), 0);
    let mut rotation = Rotation::new(files, &header(), 70_000, u64::MAX).unwrap();
    let (mut generator, mut tables, mut all) = (Generator::new(1, 4), Tables::initial(), vec![]);
    for number in 1..=20 {
        generator.remark();
        let batch = generator.batch(30);
        tables.extend(&batch.definitions);
        all.extend(spelled(&batch, &tables));
        rotation.write(&batch).unwrap();
        if number % 3 == 0 {
            generator.collector.start_generation();
            rotation.start_generation().unwrap();
            tables = Tables::initial();
        }
    }
    rotation.end(true).unwrap();
    let (trace, events) = read_with(LoomFiles::open_folder(folder.path()).unwrap());
    assert!(trace.complete && events == all);
    assert_eq!((trace.notes.len(), trace.lost_events()), (20, 100));

    let third = folder.path().join("3");
    let (part, _) = read_with(LoomFiles::open(File::open(&third).unwrap()).unwrap());
    assert!(part.complete);
    assert_eq!((part.header.start - header().start, part.duration()), (140_000, 70_000));

    std::fs::remove_file(third).unwrap();
    let (trace, _) = read_with(LoomFiles::open_folder(folder.path()).unwrap());
    assert_eq!(trace.header.start - header().start, 210_000);
    assert!(trace.notes.iter().any(|note| note.contains("before a gap")));
}

#[test]
fn a_focused_reader_gets_its_window_whole_and_what_is_open_in_it() {
    const EVENTS: u64 = 5_000_000;
    let mut file = tempfile::tempfile().unwrap();
    let mut writer = Writer::new(&file, &header()).unwrap();
    let (mut out, mut batch) = (Collector::default(), Batch::default());
    let [busy, sleeper] = [1, 2].map(|tid| out.names.thread(1, tid, "app", ""));
    let frame = out.names.named_frame("main", FunctionKind::Python);
    let (name, task, state, reason, gil) = Default::default();
    let rare = [
        (100_001, Kind::Call { frame }),
        (100_003, Kind::Waiting { state, reason, gil, task }),
        (4_700_001, Kind::Wake { target: sleeper, by: Waker::Timer }),
        (4_700_003, Kind::ProcessStart { parent: 0, command: name }),
        (4_700_005, Kind::Return),
    ];
    for (time, kind) in rare {
        out.push(Event { time, thread: sleeper, kind, ..Event::default() });
    }
    for time in 0..EVENTS {
        let kind = if time % 2 == 0 { Kind::Call { frame } } else { Kind::Return };
        out.push(Event { time, thread: busy, kind, ..Event::default() });
        if time % 8192 == 8191 || time + 1 == EVENTS {
            out.drain(time, &mut batch);
            writer.write(&batch).unwrap();
        }
    }
    writer.finish(true).unwrap();

    io::Seek::rewind(&mut file).unwrap();
    let mut source = LoomFiles::open(file).unwrap();
    assert!(source.focus(2_000_000, 2_000_100));
    let mut events = Vec::new();
    let trace = Reader::new(Box::new(source)).run(|_, batch| {
        events.extend_from_slice(&batch.events);
        Ok(std::ops::ControlFlow::Continue(()))
    });
    assert!(trace.is_ok_and(|trace| trace.complete && trace.end == EVENTS - 1));
    assert!(events.len() < EVENTS as usize / 4 && events.is_sorted_by_key(|event| event.time));
    let of_sleeper = events.iter().filter(|event| event.thread == sleeper);
    assert_eq!(of_sleeper.map(|event| (event.time, event.kind)).collect::<Vec<_>>(), rare);
    let near = events.iter().filter(|event| (2_000_000..2_000_100).contains(&event.time));
    assert_eq!(near.count(), 100);
}
