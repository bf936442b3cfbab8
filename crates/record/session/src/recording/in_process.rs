//! The provider inside the traced processes, as profiles name it and recordings start it.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use stackloom_provider::{
    Events, PYTHON_GUID, PYTHON_PROVIDER as PYTHON, Preloads, Recorder as InProcess,
};
use stackloom_wprp::{EventDescriptor, Plan, Provider};

use super::RecordOptions;

/// The variables that a launched command needs for these options.
pub fn launch_environment(options: &mut RecordOptions) -> Result<Vec<(OsString, OsString)>> {
    let preloads = Preloads { frames: options.frames, heap: options.wants_heap() };
    let token = options.token.insert(stackloom_provider::new_token());
    let calls = options.instrument.then_some(&options.calls);
    stackloom_provider::launch_environment(token, calls, preloads)
}

pub fn start_in_process(python: &[Provider], options: &RecordOptions) -> Result<Option<InProcess>> {
    let matching = |test: fn(&Provider, &EventDescriptor) -> bool| {
        Events::matching(|name, level, keywords| {
            let event = EventDescriptor { id: None, name, level, keywords };
            python.iter().any(|provider| provider.admits(&event) && test(provider, &event))
        })
    };
    let (events, stacks) = (matching(|_, _| true), matching(Provider::wants_stack));
    ensure!(
        !options.instrument || events.any_of(Events::CALLS),
        "--instrument needs a profile that admits the Python provider's call events, as Default does"
    );
    if events == Events::NONE && !options.frames {
        return Ok(None);
    }
    let RecordOptions { instrument, frames, .. } = *options;
    InProcess::start(stackloom_provider::Options {
        targets: options.targets().iter().filter_map(|target| target.pid()).collect(),
        #[cfg(target_os = "linux")]
        group: options.cgroup.clone().map(|cgroup| std::sync::Arc::new(cgroup) as _),
        token: options.token.clone(),
        events,
        stacks,
        instrument,
        frames,
    })
    .map(Some)
}

pub fn is_python(provider: &Provider) -> bool {
    provider.guid == Some(PYTHON_GUID) || provider.name.eq_ignore_ascii_case(PYTHON)
}

/// The name under which a provider is turned on and off, given any name, id or GUID of it.
pub fn provider_name(name: &str, plan: &Plan) -> String {
    let guid = name.parse().ok();
    let mut providers = plan.providers().into_iter();
    match providers.find(|provider| provider.id == name || guid.is_some() && provider.guid == guid)
    {
        Some(provider) if is_python(provider) => PYTHON.into(),
        Some(provider) => provider.name.clone(),
        None => name.into(),
    }
}
