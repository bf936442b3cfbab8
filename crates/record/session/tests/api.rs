//! The public API, as a program would use it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant, SystemTime};

use stackloom_model::*;
use stackloom_session::*;

const MS: Nanos = 1_000_000;

/// A trace with an event at each of these milliseconds, in a batch for each list.
fn trace(batches: &[&[u64]]) -> Box<dyn Source> {
    let clock = Clock { wall: Some(7000), cycles: None, raw: Some((500, 10_000_000)) };
    let header = Header { start: 1000 * MS, clock, ..Header::default() };
    let mut out = Collector::default();
    let batches = batches.iter().map(|times| {
        for &ms in *times {
            let payload = out.tagged(|fields| fields.unsigned("ms", ms));
            out.push(Event { time: (1000 + ms) * MS, payload, ..Event::default() });
        }
        let mut batch = Batch::default();
        out.drain(Nanos::MAX, &mut batch);
        batch
    });
    Box::new(Replay::new(header, batches.collect()))
}

#[test]
fn timestamps_are_on_the_chosen_clock_and_convert_back() {
    for (base, expected) in
        [(TimeBase::Monotonic, 1003 * MS), (TimeBase::Wall, 7000 + 3 * MS), (TimeBase::Raw, 30_500)]
    {
        let session = TraceSession::new(trace(&[&[3, 4], &[5]]), base).unwrap();
        assert_eq!(session.timestamps().to_trace_time(expected), 1003 * MS);
        let mut seen = Vec::new();
        let first_only = |record: Record| {
            seen.push(record.timestamp);
            ControlFlow::Break(())
        };
        session.process(first_only).unwrap();
        assert_eq!(seen, [expected]);
    }
    assert!(TraceSession::new(trace(&[&[3]]), TimeBase::Cycles).is_err());
}

#[test]
fn a_replay_gives_no_event_before_its_time() {
    let (began, mut seen) = (Instant::now(), Vec::new());
    let source = at_recorded_pace(trace(&[&[0, 120, 130], &[], &[200]]));
    let check = |record: Record| {
        let ms = record.fields().get("ms").and_then(|ms| ms.as_u64()).unwrap();
        assert!(began.elapsed() >= Duration::from_millis(ms));
        seen.push(ms);
        ControlFlow::Continue(())
    };
    let trace = TraceSession::new(source, TimeBase::Monotonic).unwrap().process(check).unwrap();
    assert_eq!((seen, trace.complete), (vec![0, 120, 130, 200], true));
}

#[cfg(target_os = "linux")]
#[test]
fn a_live_recording_and_its_file_read_alike() {
    let wall = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let mut command = std::process::Command::new("sleep");
    command.arg("0.5");
    let mut child = HeldCommand::spawn(command, false).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let profiles = stackloom_wprp::select(&[], stackloom_wprp::Mode::File).unwrap();
    let mut options = RecordOptions::new(Target::Launched(child.pid()), profiles);
    (options.output, options.providers_off) = (Some(folder.path().join("t.loom")), true);
    let recorder = Recorder::start_with(options, |_| child.release()).unwrap();
    let live = TraceSession::new(recorder.control().follow().unwrap(), TimeBase::Wall).unwrap();
    assert!(Timestamps::new(live.header(), TimeBase::Cycles).unwrap().frequency > 1_000_000);
    let before = wall();
    recorder.control().mark("here").unwrap();
    let after = wall();

    let time_of_mark = |session: TraceSession| {
        let mut times = Vec::new();
        let trace = session.process(|record| {
            assert!(!matches!(record.event.kind, Kind::Sample { .. } | Kind::Switch { .. }));
            times
                .extend(matches!(record.event.kind, Kind::Mark { .. }).then_some(record.timestamp));
            ControlFlow::Continue(())
        });
        assert!(trace.unwrap().complete && times.len() == 1);
        times[0]
    };
    let heard = time_of_mark(live);
    assert!((before - MS..after + MS).contains(&heard));
    let file = recorder.wait().unwrap().file.unwrap();
    let stored = TraceSession::open(file, &OpenOptions::new(Needs::ALL), TimeBase::Wall).unwrap();
    assert_eq!(time_of_mark(stored), heard);
    assert!(child.wait().unwrap().success());
}
