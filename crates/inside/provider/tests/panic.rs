//! A panic silences its whole process, so this test has one to itself.
#![cfg(target_os = "linux")]

use stackloom_model::{Batch, Capture, Collector, Kind, Phase};
use stackloom_provider::send::Listeners;
use stackloom_provider::{Events, Options, Recorder, fault};

#[test]
fn a_panic_ends_the_events_and_is_noted() {
    let targets = vec![std::process::id()];
    let options = Options { targets, events: Events::MARK, ..Options::default() };
    let mut recorder = Recorder::start(options).unwrap();
    let mark = || Listeners::of(Events::MARK).mark("m", Phase::Instant, 0, &[]);
    assert_eq!(fault::contain(mark), Some(()));
    assert_eq!(fault::contain::<()>(|| panic!("on purpose")), None);
    mark();

    let (mut out, mut batch) = (Collector::default(), Batch::default());
    recorder.finish(&mut out).unwrap();
    out.drain(u64::MAX, &mut batch);
    let marks = batch.events.iter().filter(|event| matches!(event.kind, Kind::Mark { .. }));
    assert_eq!(marks.count(), 1);
    assert!(batch.notes[0].ends_with("a bug in stackloom: on purpose"));
}
