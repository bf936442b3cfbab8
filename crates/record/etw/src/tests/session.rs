//! The order of the calls, their failures, and what is left afterwards.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use stackloom_model::{Capture, Collector};
use uuid::Uuid;

use super::stand_in::{DEAD_PID, StandIn};
use super::{compile, default_profile};
use crate::{Control, Enable, Etw, EtwCapture, LeftOut, Session, SessionPlan, self_test};

const STARTING: [&str; 8] = [
    "start",
    "open",
    "interval 10000",
    "stacks 3",
    "flags 0x1000817",
    "enable A 0x1",
    "state A 0x8",
    "enable B 0x2",
];

fn plan() -> SessionPlan {
    let provider = |name: &str, keywords| Enable {
        name: name.into(),
        guid: Uuid::new_v4(),
        keywords,
        ..Enable::default()
    };
    let providers = vec![
        Enable { state_on_start: Some(8), ..provider("A", 1) },
        provider("B", 2),
        Enable { state_only: true, state_on_stop: Some(0x40), ..provider("C", 4) },
    ];
    SessionPlan { providers, ..compile(&default_profile()) }
}

fn start(etw: &Arc<StandIn>) -> Result<EtwCapture> {
    EtwCapture::start(etw.clone(), plan(), None, None, Default::default())
}

fn message<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it should have failed"))
}

#[test]
fn calls_come_in_order_and_an_empty_trace_is_a_failure() {
    let etw = StandIn::new();
    let mut capture = start(&etw).unwrap();
    assert_eq!(std::mem::take(&mut etw.state().calls), STARTING);
    assert!(message(capture.finish(&mut Collector::default())).contains("no event"));
    drop(capture);
    let stopping =
        ["enable C 0x40", "state C 0x40", "disable C 0x40", "stop", "interval 156250", "close"];
    assert_eq!(etw.state().calls, stopping);
    etw.assert_clean();
}

#[test]
fn a_failure_at_any_step_undoes_the_others() {
    for (index, call) in STARTING.into_iter().enumerate() {
        let etw = StandIn::new();
        etw.state().failing = Some((call.into(), ErrorKind::QuotaExceeded));
        assert!(message(start(&etw)).contains("quota exceeded"), "{call}");
        etw.assert_clean();
        let calls = etw.state().calls.clone();
        assert_eq!(calls[..=index], STARTING[..=index]);
        let undoing = ["stop", "interval 156250", "close"];
        assert!(calls[index + 1..].iter().all(|call| undoing.contains(&&call[..])), "{calls:?}");
    }
}

#[test]
fn a_session_stops_when_dropped_or_when_its_closing_state_fails() {
    let etw = StandIn::new();
    drop(start(&etw).unwrap());
    etw.assert_clean();

    let mut capture = start(&etw).unwrap();
    etw.state().failing = Some(("state C".into(), ErrorKind::Other));
    assert!(message(capture.finish(&mut Collector::default())).contains("provider C"));
    assert_eq!(etw.state().sessions, [""; 0]);
}

#[test]
fn only_the_sessions_of_dead_recorders_are_stopped() {
    let (etw, others) = (StandIn::new(), ["NT Kernel Logger", "stackloom-77-1", "stackloom-x"]);
    etw.state().sessions = others.map(String::from).into();
    etw.state().sessions.push(format!("stackloom-{DEAD_PID}-2"));
    etw.state().failing = Some(("start".into(), ErrorKind::AlreadyExists));
    drop(Session::start(etw.clone(), plan()).unwrap());
    assert_eq!(etw.state().calls, ["stop", "start", "stop", "start", "stop"]);
    assert_eq!(etw.state().sessions, others);
}

#[test]
fn refusals_name_their_cause() {
    let etw = StandIn::new();
    let left_out =
        vec![LeftOut { kind: "provider", name: "P".into(), reason: "unknown", strict: true }];
    let strict = Session::start(etw.clone(), SessionPlan { left_out, ..plan() });
    assert!(
        message(strict).starts_with("the provider P cannot start: unknown")
            && etw.state().calls.is_empty()
    );
    etw.state().failing = Some(("start".into(), ErrorKind::PermissionDenied));
    assert_eq!(message(start(&etw)), "ETW needs administrator rights");
}

#[test]
fn providers_are_switched_but_lifetimes_stay() {
    let etw = StandIn::new();
    let mut capture = start(&etw).unwrap();
    etw.state().calls.clear();
    for (name, on) in [("CSwitch", false), ("Loader", false), ("B", false), ("CSwitch", true)] {
        assert!(capture.set_enabled(name, on).unwrap());
    }
    assert!(!capture.set_enabled("Other", true).unwrap());
    let expected = ["flags 0x1000807", "flags 0x1000807", "disable B 0x2", "flags 0x1000817"];
    assert_eq!(etw.state().calls, expected);
}

#[test]
fn a_session_that_another_program_stops_is_an_error() {
    let etw = StandIn::new();
    let mut capture = start(&etw).unwrap();
    etw.control(&etw.session_names()[0], Control::Stop).unwrap();
    let polled = capture.poll(&mut Collector::default(), Duration::from_secs(60));
    assert!(message(polled).contains("another program stopped"));
    drop(capture);
    etw.assert_clean();
}

#[test]
fn the_self_test_passes_only_if_its_event_comes_back() {
    let etw = StandIn::new();
    self_test(etw.clone()).unwrap();
    etw.assert_clean();

    for call in ["start", "open", "enable", "write", "flush"] {
        let etw = StandIn::new();
        etw.state().failing = Some((call.into(), ErrorKind::Unsupported));
        assert!(message(self_test(etw.clone())).contains("unsupported"), "{call}");
        etw.assert_clean();
    }
    let etw = StandIn::new();
    etw.state().is_hollow = true;
    assert!(message(self_test(etw.clone())).contains("did not come back"));
    etw.assert_clean();
}
