//! Compiles a plan to what the Linux captures understand, and accounts for each of its elements.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};
use stackloom_linux::{
    Counter, Economy, Options, REQUESTS_PROVIDER, Stacks, Tracepoints, tracepoints_matching,
};
use stackloom_model::{CaptureKind, Kind};
use stackloom_provider::PYTHON_PROVIDER as PYTHON;
use stackloom_wprp::{CollectorKind, EventDescriptor, HardwareCounter, Plan, Provider, suggestion};

use super::keywords;

use crate::recording::{KindFilter, is_python};
use crate::{Element, Support};

const NEEDS_KERNEL: &str = "needs the kernel capture: root or --sudo";
const NO_EQUIVALENT: &str = "Linux has no equivalent";

/// The starts and the ends of processes, threads and modules, as `Stacks` names them.
const LIFETIMES: [[&str; 2]; 3] = [
    ["ProcessCreate", "ProcessDelete"],
    ["ThreadCreate", "ThreadDelete"],
    ["ImageLoad", "ImageUnload"],
];

/// How an element differs from what Windows records, if it does. An error says why it is missing.
type Outcome = Result<String>;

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

struct Compiler<'a> {
    out: Compiled,
    capture: CaptureKind,
    stacks: Vec<&'a str>,
    /// The listed stacks that some recorded event has taken up.
    used_stacks: BTreeSet<&'a str>,
    accounted: BTreeSet<(String, String, Support)>,
    /// Finding the nearest tracepoint is slow, so only the first few misses get a suggestion.
    suggestions_left: usize,
}

pub fn nothing(rate: u32, buffer_ceiling: u64) -> Options {
    Options {
        rate,
        economy: Economy::Off,
        samples: None,
        switches: None,
        wakes: None,
        processes: None,
        threads: None,
        modules: None,
        tracepoints: Vec::new(),
        counters: Vec::new(),
        presents: false,
        requests: false,
        faults: false,
        buffer_ceiling,
    }
}

pub fn compile(plan: &Plan, capture: CaptureKind, rate: u32) -> Compiled {
    let system = nothing(rate, plan.buffer_bytes(super::total_memory()));
    let (python, providers, elements, refusals) = Default::default();
    let out = Compiled { system, python, providers, elements, refusals };
    let mut compiler = Compiler {
        out,
        capture,
        stacks: plan.stacks(),
        used_stacks: BTreeSet::new(),
        accounted: BTreeSet::new(),
        suggestions_left: 4,
    };

    let counters: Vec<_> = plan.collectors.iter().flat_map(|c| &c.counters).collect();
    counters.iter().for_each(|counters| compiler.hardware(counters));
    for keyword in plan.system_keywords() {
        let outcome = compiler.keyword(keyword);
        compiler.account("keyword", keyword, outcome, false);
    }
    for stack in plan.stacks() {
        let event = compiler.out.elements.iter().find(|element| element.name == stack);
        let outcome = match event.filter(|event| event.support == Support::Unavailable) {
            _ if compiler.used_stacks.contains(stack) => Ok(String::new()),
            Some(event) => Err(anyhow!(event.detail.clone())),
            None if capture != CaptureKind::Kernel && LIFETIMES.as_flattened().contains(&stack) => {
                unavailable(NEEDS_KERNEL)
            }
            None => unavailable("no such event is recorded"),
        };
        compiler.account("stack", stack, outcome, false);
    }
    for provider in plan.providers() {
        let outcome = compiler.provider(provider);
        let name = if is_python(provider) { PYTHON } else { &provider.name };
        compiler.account("provider", name, outcome, provider.strict);
    }
    for collector in plan.collectors.iter().filter(|c| c.kind == CollectorKind::Heap) {
        let difference = "allocations are sampled, as by --heap, in all the target's processes";
        compiler.account("heap collector", &collector.name, Ok(difference.into()), false);
    }
    compiler.out
}

fn unavailable(why: &'static str) -> Outcome {
    Err(anyhow!(why))
}

/// The captures have one setting for the start and the end of a process, thread or module.
pub fn unwanted_stack(plan: &Plan) -> Option<KindFilter> {
    let stacks = plan.stacks();

    let [process, thread, module] = LIFETIMES.map(|pair| pair.map(|name| stacks.contains(&name)));
    let is_unwanted = move |kind: &Kind| match kind {
        Kind::ProcessStart { .. } => !process[0],
        Kind::ProcessEnd { .. } => !process[1],
        Kind::ThreadStart => !thread[0],
        Kind::ThreadEnd => !thread[1],
        Kind::ModuleLoad { .. } => !module[0],
        Kind::ModuleUnload { .. } => !module[1],
        _ => false,
    };
    let differ = [process, thread, module].iter().any(|[start, end]| start != end);
    differ.then(|| Box::new(is_unwanted) as _)
}

impl Compiler<'_> {
    fn account(&mut self, kind: &str, name: &str, outcome: Outcome, strict: bool) {
        let (support, detail) = match outcome {
            Ok(detail) if detail.is_empty() => (Support::Honoured, detail),
            Ok(detail) => (Support::Approximated, detail),
            Err(error) => (Support::Unavailable, format!("{error:#}")),
        };
        if strict && support == Support::Unavailable {
            self.out.refusals.push(format!("the {kind} {name} cannot start: {detail}"));
        }
        if self.accounted.insert((kind.into(), name.into(), support)) {
            self.out.elements.push(Element {
                kind: kind.into(),
                name: name.into(),
                support,
                detail,
            });
        }
    }

    /// Whether the profile lists any of `names` under Stacks.
    fn stacks(&mut self, names: &[&str]) -> Stacks {
        let listed: Vec<_> = self.stacks.iter().filter(|stack| names.contains(stack)).collect();
        self.used_stacks.extend(listed.iter().copied());
        if listed.is_empty() { Stacks::Without } else { Stacks::With }
    }

    /// Only the kernel capture is there at the moment of these events.
    fn lifetime_stacks(&mut self, names: &[&str]) -> Option<Stacks> {
        Some(self.stacks(if self.capture == CaptureKind::Kernel { names } else { &[] }))
    }

    fn need_kernel(&self) -> Result<()> {
        ensure!(self.capture == CaptureKind::Kernel, NEEDS_KERNEL);
        Ok(())
    }

    fn keyword(&mut self, keyword: &str) -> Outcome {
        let keyword = if keyword == "CompactCSwitch" { "CSwitch" } else { keyword };
        let mut difference = "";
        match keyword {
            "ProcessThread" => {
                self.out.system.processes = self.lifetime_stacks(&LIFETIMES[0]);
                self.out.system.threads = self.lifetime_stacks(&LIFETIMES[1]);
            }
            "Loader" => self.out.system.modules = self.lifetime_stacks(&["ImageLoad"]),
            "SampledProfile" => self.out.system.samples = Some(self.stacks(&[keyword])),
            "CSwitch" => {
                self.out.system.switches = Some(self.stacks(&[keyword]));
                if self.capture != CaptureKind::Kernel {
                    difference = "waits are sampled";
                }
            }
            "ReadyThread" => {
                self.need_kernel()?;
                self.out.system.wakes = Some(self.stacks(&[keyword]));
            }
            "CpuConfig" => return Ok("the trace's header has the number of CPUs".into()),
            "PmcProfile" => {
                let mut counters =
                    self.out.elements.iter().filter(|element| element.kind == "counter");
                let any_works = counters.any(|element| element.support != Support::Unavailable);
                ensure!(any_works, "no hardware counter is recorded");
                return Ok(String::new());
            }
            _ => difference = self.kernel_keyword(keyword)?,
        }
        self.out.providers.insert(keyword.into());
        Ok(difference.into())
    }

    fn kernel_keyword(&mut self, keyword: &str) -> Result<&'static str> {
        if let Some((event, stacks)) = keywords::faults(keyword) {
            self.counter(keyword, event, 1, stacks)?;
            return Ok("");
        }
        let (tracepoints, difference) =
            keywords::tracepoints(keyword).ok_or(anyhow!(NO_EQUIVALENT))?;
        self.need_kernel()?;
        let mut is_found = false;
        for (name, stacks) in &tracepoints {
            if !tracepoints_matching(name)?.is_empty() {
                let stacks = self.stacks(stacks);
                self.tracepoint(name, keyword, stacks);
                is_found = true;
            }
        }
        ensure!(is_found, "this kernel lacks the tracepoint {}", tracepoints[0].0);
        Ok(difference)
    }

    /// A tracepoint that several providers want is recorded once, for the first.
    fn tracepoint(&mut self, name: &str, provider: &str, stacks: Stacks) {
        let tracepoints = &mut self.out.system.tracepoints;
        match tracepoints.iter_mut().find(|known| known.pattern == name) {
            Some(known) if stacks == Stacks::With => known.stacks = stacks,
            Some(_) => {}
            None => {
                let (pattern, provider) = (name.into(), provider.into());
                tracepoints.push(Tracepoints { pattern, provider, stacks });
            }
        }
    }

    fn counter(
        &mut self,
        name: &str,
        event: (u32, u64),
        period: u64,
        stacks: &[&str],
    ) -> Result<()> {
        self.need_kernel()?;
        let (kind, config) = event;
        let counter = Counter { name: name.into(), kind, config, period, stacks: Stacks::Without };
        counter.check()?;
        let stacks = self.stacks(stacks);
        if self.out.providers.insert(name.into()) {
            self.out.system.counters.push(Counter { stacks, ..counter });
        }
        Ok(())
    }

    fn hardware(&mut self, counters: &HardwareCounter) {
        let sampled = counters.sampled.iter().map(|(name, period)| (name, *period, ""));
        let counted = counters.counted.iter();
        let counted = counted.map(|name| (name, None, "sampled, and not read at other events"));
        for (name, period, difference) in sampled.chain(counted) {
            let outcome = match keywords::counter(name) {
                Some((event, usual)) => {
                    let period = period.filter(|&period| period > 0).unwrap_or(usual);
                    self.counter(name, event, period, &["PmcInterrupt"]).map(|()| difference.into())
                }
                None => unavailable("perf_event has no such generic counter"),
            };
            self.account("counter", name, outcome, counters.strict);
        }
        if counters.last_branch {
            let outcome = unavailable("branch records are not collected");
            self.account("counter", "LastBranch", outcome, counters.strict);
        }
    }

    fn provider(&mut self, provider: &Provider) -> Outcome {
        if provider.name.eq_ignore_ascii_case(REQUESTS_PROVIDER) {
            self.need_kernel()?;
            self.out.system.requests = true;
            self.out.providers.insert(REQUESTS_PROVIDER.into());
            return Ok(String::new());
        }
        ensure!(is_python(provider) || provider.name.contains(':'), "it is a Windows provider");
        ensure!(!provider.capture_state_only, "it has no state to capture");
        if is_python(provider) {
            self.out.python.push(provider.clone());
            self.out.providers.insert(PYTHON.into());
        } else {
            self.tracepoint_provider(provider)?;
        }
        let is_unfiltered = provider.process_filter.is_empty();
        Ok(if is_unfiltered { "" } else { "ProcessExeFilter is not applied" }.into())
    }

    fn tracepoint_provider(&mut self, provider: &Provider) -> Result<()> {
        self.need_kernel()?;
        let names = tracepoints_matching(&provider.name)?;
        if names.is_empty() {
            let all =
                if self.suggestions_left > 0 { tracepoints_matching("*:*")? } else { Vec::new() };
            self.suggestions_left = self.suggestions_left.saturating_sub(1);
            let hint = suggestion(&provider.name, all.iter().map(String::as_str));
            bail!("this kernel has no such tracepoint{hint}");
        }
        for full_name in &names {
            let name = full_name.split_once(':').map_or(full_name.as_str(), |parts| parts.1);
            let event = EventDescriptor { name, ..EventDescriptor::default() };
            if provider.admits(&event) {
                let stacks =
                    if provider.wants_stack(&event) { Stacks::With } else { Stacks::Without };
                self.tracepoint(full_name, &provider.name, stacks);
            }
        }
        self.out.providers.insert(provider.name.clone());
        Ok(())
    }
}
