//! What assembled recordings are read as.

mod writer;

use std::io::Cursor;

use stackloom_model::{Event, Kind, Needs, Reader, Trace, Waker};
use stackloom_perfdata::{Options, PerfData, sample_type::*};
use writer::*;

fn recording(is_compressed: bool) -> Vec<u8> {
    let trailer = words(&[IDS, 1, 1]);
    let round = record(68, 0, &[]);
    let mut data = [
        record(3, USER, &[&words(&[IDS]), b"program\0", &trailer]),
        record(1, USER, &[&words(&[IDS, 0x1000, 0x1000, 0]), b"//anon\0\0", &trailer]),
        [sample(10), sample(40), round.clone(), sample(20), sample(50), round, sample(45)].concat(),
        record(2, 0, &[&words(&[1, 3]), &trailer]),
        [
            wake(60, 0, TIMER_ADDRESS + 16),
            wake(61, 8, TIMER_ADDRESS + 16),
            wake(62, 8, TIMER_ADDRESS),
        ]
        .concat(),
    ]
    .concat();
    if is_compressed {
        data = compressed(&data);
    }
    let attrs = [attr(1, 0, REGS_USER | STACK_USER, 1), attr(2, 5, RAW, 2)].concat();
    piped(&attrs, &tracing_data(&[WAKING]), &data)
}

fn read(bytes: Vec<u8>, options: &Options) -> Option<(Vec<Event>, Trace)> {
    let source = PerfData::open_pipe(Box::new(Cursor::new(bytes)), Needs::ALL, options).ok()?;
    let (mut reader, mut events) = (Reader::new(Box::new(source)), Vec::new());
    while let Some((_, batch)) = reader.next_batch().expect("no panic") {
        events.extend(&batch.events);
    }
    Some((events, reader.into_trace()))
}

fn with_kallsyms() -> (Options, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "ffffffff81000010 t hrtimer_wakeup\r\nffffffff81000020 T other\r\n")
        .unwrap();
    (Options { kallsyms: Some(file.path().into()), ..Options::default() }, file)
}

#[test]
fn rounds_are_merged_and_wakers_told_apart() {
    let (options, _file) = with_kallsyms();
    for is_compressed in [false, true] {
        let (events, trace) = read(recording(is_compressed), &options).unwrap();
        assert!(trace.complete);
        assert_eq!(trace.lost_events(), 3);
        let samples = events.iter().filter(|event| matches!(event.kind, Kind::Sample { .. }));
        assert_eq!(samples.map(|event| event.time).collect::<Vec<_>>(), [10, 20, 40, 45, 50]);
        let wakers = events.iter().filter_map(|event| match event.kind {
            Kind::Wake { target, by } if trace.tables[target].tid == 9 => Some(by),
            _ => None,
        });
        assert_eq!(wakers.collect::<Vec<_>>(), [Waker::Thread, Waker::Interrupt, Waker::Timer]);
    }
}

#[test]
fn a_bpf_program_has_its_recorded_name_and_not_that_of_a_later_one() {
    let (options, file) = with_kallsyms();
    let listed = "ffffffff81000010 t own\nffffffffc0000000 t bpf_prog_later\t[bpf]\n";
    std::fs::write(&file, listed).unwrap();
    let start = 0xffff_ffff_c000_0000;
    let loaded =
        record(17, 0, &[&words(&[start, 64]), b"bpf_prog_then\0\0\0", &words(&[IDS, 1, 2])]);
    let records = [loaded, wake(60, 0, start + 8)].concat();
    let bytes = piped(&attr(2, 5, RAW, 2), &tracing_data(&[WAKING]), &records);
    let (events, Trace { tables, .. }) = read(bytes, &options).unwrap();
    let frame = tables[tables[events.last().unwrap().stack].frame];
    assert_eq!(&*tables[tables[frame.function].name], "bpf_prog_then");
}
