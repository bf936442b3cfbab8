use std::io::{self, Read};

use stackloom_model::*;
use stackloom_store::{Loom, Writer};

use crate::synthetic::*;

#[test]
fn every_kind_of_event_and_row_comes_back() {
    let (bytes, expected) = written(1, 1, 500);
    let (trace, events) = read(&bytes);
    assert_eq!(events, expected);
    assert_eq!(trace.header, header());
    assert_eq!(
        (trace.complete, trace.lost_events(), trace.notes),
        (true, 5, vec!["a note".into()])
    );
}

#[test]
fn generations_are_rejoined_with_each_name_once() {
    let (bytes, expected) = written(2, 5, 100);
    let (trace, events) = read(&bytes);
    assert_eq!(events, expected);
    assert_eq!(trace.tables.strings.iter().filter(|text| &***text == "python").count(), 1);
}

#[test]
fn large_tables_and_batches_are_split() {
    let mut out = Collector::default();
    let frame = out.names.named_frame("recurse", FunctionKind::Python);
    let stack = out.names.stack(std::iter::repeat_n(frame, 300_000));
    (0..100_000).for_each(|time| out.push(Event { time, stack, ..Event::default() }));
    let (mut batch, mut writer) = (Batch::default(), Writer::new(Vec::new(), &header()).unwrap());
    out.drain(Nanos::MAX, &mut batch);
    writer.write(&batch).unwrap();

    let mut reader = Reader::new(Box::new(open(&writer.finish(true).unwrap()).unwrap()));
    let mut events = Vec::new();
    while let Some((_, read)) = reader.next_batch().unwrap() {
        events.append(&mut read.events);
    }
    assert!(events == batch.events);
    assert_eq!(reader.trace().tables.frames_of(stack).count(), 300_000);
}

#[test]
fn narrowing_leaves_out_chunks_but_no_process() {
    let mut writer = Writer::new(Vec::new(), &header()).unwrap();
    let start = Kind::ProcessStart { parent: 1, command: StringId::NONE };
    for (time, kind) in [(10, start), (20, Kind::Generic), (30, Kind::Generic), (40, Kind::Generic)]
    {
        let events = vec![Event { time, kind, ..Event::default() }];
        writer.write(&Batch { events, ..Batch::default() }).unwrap();
        writer.flush().unwrap();
    }
    let (mut source, mut batch) = (open(&writer.finish(true).unwrap()).unwrap(), Batch::default());
    source.narrow(30, 35);
    source.read(&mut batch).unwrap();
    assert_eq!(batch.events.iter().map(|event| event.time).collect::<Vec<_>>(), [10, 30]);
    assert_eq!(batch.reached, 40);
}

#[test]
fn a_read_that_times_out_inside_a_chunk_loses_nothing() {
    struct Halting(io::Cursor<Vec<u8>>, bool);
    impl Read for Halting {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 && self.0.position() > 500 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.0.read(&mut buffer[..23])
        }
    }
    let (bytes, expected) = written(3, 2, 20);
    let (trace, events) =
        read_with(Loom::open(Halting(io::Cursor::new(bytes), false), None).unwrap());
    assert_eq!((trace.complete, events), (true, expected));
}

#[test]
fn a_quiet_recording_reaches_its_file_within_half_a_second() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.as_file(), &header()).unwrap();
    writer.write(&Generator::new(4, 4).batch(1)).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(400));
    writer.write(&Batch::default()).unwrap();
    let (trace, events) = read(&std::fs::read(file.path()).unwrap());
    assert_eq!((trace.complete, events.len()), (false, 1));
}
