//! Compiles a plan to what the portable capture understands, and accounts for its elements.

use std::collections::BTreeSet;

use stackloom_provider::PYTHON_PROVIDER;
use stackloom_windows::Options;
use stackloom_wprp::{CollectorKind, Plan, Provider};

use crate::recording::is_python;
use crate::{Element, Support};

const NEEDS_ETW: (Support, &str) = (Support::Unavailable, "the portable capture does not see it");
const HONOURED: (Support, &str) = (Support::Honoured, "");

#[derive(Default)]
pub struct Compiled {
    pub system: Options,
    /// The enablings of the in-process provider.
    pub python: Vec<Provider>,
    /// The names that turn things on and off.
    pub providers: BTreeSet<String>,
    pub elements: Vec<Element>,
    /// Elements that the profile insists on, and that are unavailable.
    pub refusals: Vec<String>,
}

pub fn compile(plan: &Plan, rate: u32) -> Compiled {
    let mut out =
        Compiled { system: Options { rate, ..Options::default() }, ..Compiled::default() };
    for keyword in plan.system_keywords() {
        let fate = out.keyword(keyword);
        out.account("keyword", keyword, fate, false);
    }
    for stack in plan.stacks() {
        let wanted = match stack {
            "SampledProfile" if out.system.samples => Some(&mut out.system.sample_stacks),
            "CSwitch" if out.system.waits => Some(&mut out.system.wait_stacks),
            _ => None,
        };
        let fate = wanted.map(|wanted| *wanted = true).map_or(NEEDS_ETW, |()| HONOURED);
        out.account("stack", stack, fate, false);
    }
    for provider in plan.providers() {
        if !is_python(provider) || provider.capture_state_only {
            out.account("provider", &provider.name, NEEDS_ETW, provider.strict);
            continue;
        }
        out.python.push(provider.clone());
        out.providers.insert(PYTHON_PROVIDER.into());
        let fate = match provider.process_filter.is_empty() {
            true => HONOURED,
            false => (Support::Approximated, "ProcessExeFilter is not applied"),
        };
        out.account("provider", PYTHON_PROVIDER, fate, false);
    }
    for collector in &plan.collectors {
        if collector.kind == CollectorKind::Heap {
            out.account("heap collector", &collector.name, NEEDS_ETW, false);
        }
        for counters in &collector.counters {
            for name in counters.sampled.iter().map(|sampled| &sampled.0).chain(&counters.counted) {
                out.account("counter", name, NEEDS_ETW, counters.strict);
            }
        }
    }
    out
}

impl Compiled {
    fn keyword(&mut self, keyword: &str) -> (Support, &'static str) {
        let keyword = if keyword == "CompactCSwitch" { "CSwitch" } else { keyword };
        let (wanted, fate) = match keyword {
            "ProcessThread" => {
                self.system.threads = true;
                (&mut self.system.processes, HONOURED)
            }
            "Loader" => (&mut self.system.modules, HONOURED),
            "SampledProfile" => (&mut self.system.samples, HONOURED),
            "CSwitch" => (&mut self.system.waits, (Support::Approximated, "waits are sampled")),
            "CpuConfig" => {
                return (Support::Approximated, "the trace's header has the number of CPUs");
            }
            _ => return NEEDS_ETW,
        };
        *wanted = true;
        self.providers.insert(keyword.into());
        fate
    }

    fn account(
        &mut self,
        kind: &str,
        name: &str,
        (support, detail): (Support, &str),
        strict: bool,
    ) {
        if strict && support == Support::Unavailable {
            self.refusals.push(format!("the {kind} {name} cannot start: {detail}"));
        }
        let element =
            Element { kind: kind.into(), name: name.into(), support, detail: detail.into() };
        if !self.elements.contains(&element) {
            self.elements.push(element);
        }
    }
}
