//! Starts the ETW capture, with the portable one beside it for the Python frames.

use std::sync::Arc;

use anyhow::{Result, ensure};
use stackloom_etw::{EtwCapture, LeftOut, Options, SessionPlan, Windows};
use stackloom_model::{Capture, CaptureKind};
use stackloom_provider::{PYTHON_GUID, PYTHON_PROVIDER};
use stackloom_windows::start_portable as start_sampler;
use stackloom_wprp::Plan;

use super::{plan, total_memory};
use crate::recording::{Captures, start_in_process};
use crate::{Element, RecordOptions, Started, Support};

pub fn self_test() -> Result<()> {
    stackloom_etw::self_test(Arc::new(Windows))
}

pub fn compile(plan: &Plan, rate: u32) -> SessionPlan {
    let options =
        Options { rate, total_memory: total_memory(), served_elsewhere: vec![PYTHON_GUID] };
    let look_up = |name: &str| match name.eq_ignore_ascii_case(PYTHON_PROVIDER) {
        true => Some(PYTHON_GUID),
        false => Windows.provider_guid(name),
    };
    SessionPlan::compile(plan, &options, &look_up)
}

/// `portable` has every element of the profile. Only the Python provider fares the same here.
pub fn elements(session: &SessionPlan, mut portable: Vec<Element>) -> Vec<Element> {
    for element in portable.iter_mut().filter(|element| element.name != PYTHON_PROVIDER) {
        (element.support, element.detail) = (Support::Honoured, String::new());
    }
    for LeftOut { kind, name, reason, .. } in &session.left_out {
        portable.retain(|element| element.kind != *kind || element.name != *name);
        let (kind, name, detail) = (kind.to_string(), name.clone(), reason.to_string());
        portable.push(Element { kind, name, support: Support::Unavailable, detail });
    }
    portable
}

/// Call it only once the self-test has passed.
pub fn start(session: SessionPlan, options: &RecordOptions) -> Result<Captures> {
    let portable = plan::compile(&options.profiles.plan, options.rate);
    let elements = elements(&session, portable.elements);
    let python = portable.python.first().map(|_| PYTHON_PROVIDER);
    let providers: Vec<_> = session.names().chain(python).map(String::from).collect();
    ensure!(python.is_some() || session.names().count() > 0, "the profile has nothing to record");

    let (target, mut sampler) = (options.target.pid(), None::<Box<dyn Capture>>);
    if let Some(pid) = target.filter(|_| !session.stacks.is_empty()) {
        let stacks = stackloom_windows::Options {
            samples: true,
            sample_stacks: true,
            waits: true,
            wait_stacks: true,
            ..portable.system
        };
        sampler = Some(start_sampler(pid, stacks)?);
    }
    let capture =
        EtwCapture::start(Arc::new(Windows), session, target, sampler, Default::default())?;
    let in_process = start_in_process(&portable.python, options)?;
    let started = Started { capture: CaptureKind::Etw, fallback: None, elements };
    Ok(Captures::new(Box::new(capture), in_process, providers, started))
}
