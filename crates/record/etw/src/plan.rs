//! A profile as the plain values that ETW's calls take.
//!
//! All of a profile's collectors become one system logger: a consumer can follow only one
//! real-time session, and since Windows 8 that kind takes ordinary providers too.

use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use stackloom_wprp::{self as wprp, CollectorKind, KeywordFilter, Plan, Provider};
use uuid::Uuid;

use crate::constants::*;
use crate::kernel;

const REAL_TIME_BUFFER_KB: u32 = 64;
const LARGEST_BUFFER_KB: u64 = 16 << 10;
const LEAST_BUFFERS: u32 = 256;
const MOST_BUFFERS: u32 = 1024;
/// The kernel's bounds for the sampling interval, in 100 ns.
const INTERVALS: (u32, u32) = (1221, 10_000_000);

pub struct Options {
    /// Samples a second.
    pub rate: u32,
    pub total_memory: u64,
    /// Providers whose events reach the recording by another way.
    pub served_elsewhere: Vec<Uuid>,
}

#[derive(Clone, Debug, Default)]
pub struct SessionPlan {
    pub properties: Properties,
    /// WPR's keywords, each with its kernel mask.
    pub keywords: Vec<(String, u32)>,
    /// The classes and opcodes of the kernel events that get a stack.
    pub stacks: Vec<(Uuid, u8)>,
    /// In 100 ns.
    pub sample_interval: Option<u32>,
    pub providers: Vec<Enable>,
    pub left_out: Vec<LeftOut>,
}

/// The fields of `EVENT_TRACE_PROPERTIES`. The default is a real-time session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Properties {
    pub buffer_kb: u32,
    pub minimum_buffers: u32,
    pub maximum_buffers: u32,
    pub log_file_mode: u32,
    /// The kernel events that are on from the start, so that the session opens with their rundown.
    pub enable_flags: u32,
    pub clock: u32,
    pub flush_seconds: u32,
    pub file: Option<PathBuf>,
    pub maximum_file_mb: u32,
}

impl Default for Properties {
    fn default() -> Self {
        Self {
            buffer_kb: REAL_TIME_BUFFER_KB,
            minimum_buffers: LEAST_BUFFERS,
            maximum_buffers: MOST_BUFFERS,
            log_file_mode: EVENT_TRACE_REAL_TIME_MODE | EVENT_TRACE_SYSTEM_LOGGER_MODE,
            enable_flags: kernel::LIFETIMES,
            clock: CLOCK_PERFORMANCE_COUNTER,
            flush_seconds: 1,
            file: None,
            maximum_file_mb: 0,
        }
    }
}

impl Properties {
    /// The profile's buffers are a ceiling, which the session grows to only under load.
    fn size_buffers(&mut self, plan: &Plan, total_memory: u64) {
        let buffers = plan.buffer_bytes(total_memory) / (u64::from(self.buffer_kb) << 10);
        if buffers > 0 {
            self.maximum_buffers = buffers.try_into().unwrap_or(u32::MAX);
        }
        let least = (LEAST_BUFFERS * REAL_TIME_BUFFER_KB).div_ceil(self.buffer_kb);
        self.minimum_buffers = least.min(self.maximum_buffers);
    }
}

/// The arguments of `EnableTraceEx2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enable {
    pub name: String,
    pub guid: Uuid,
    pub level: u8,
    pub keywords: u64,
    /// `EVENT_ENABLE_PROPERTY_*`.
    pub properties: u32,
    pub filters: Vec<Filter>,
    /// It is on only while it is asked for its state.
    pub state_only: bool,
    /// The keywords with which it is asked for its state as the session starts, and as it stops.
    pub state_on_start: Option<u64>,
    pub state_on_stop: Option<u64>,
}

/// An `EVENT_FILTER_TYPE_*` and its structure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    pub kind: u32,
    pub data: Vec<u8>,
}

/// Something that the profile asks for and the session will not do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeftOut {
    /// Such as "keyword" or "provider".
    pub kind: &'static str,
    pub name: String,
    pub reason: &'static str,
    /// The profile wants the recording to fail without it.
    pub strict: bool,
}

impl SessionPlan {
    /// A real-time session. `look_up` gives the GUID of a provider that the machine knows by name.
    pub fn compile(plan: &Plan, options: &Options, look_up: &dyn Fn(&str) -> Option<Uuid>) -> Self {
        let mut session = Self::default();
        session.properties.size_buffers(plan, options.total_memory);
        session.add_kernel(plan, options.rate);

        let mut by_guid: IndexMap<Uuid, Vec<&Provider>> = IndexMap::new();
        for provider in plan.providers() {
            match provider.guid.or_else(|| look_up(&provider.name)) {
                Some(guid) if options.served_elsewhere.contains(&guid) => {}
                Some(guid) => by_guid.entry(guid).or_default().push(provider),
                None => {
                    let reason = "no provider of that name is registered on this machine";
                    session.leave_out("provider", &provider.name, reason, provider.strict);
                }
            }
        }
        by_guid.into_iter().for_each(|(guid, uses)| session.add_provider(guid, &uses));
        session
    }

    /// Makes it a session that Windows itself writes to the `.etl` file `path`.
    pub fn write_to(&mut self, path: &Path, plan: &Plan, options: &Options) {
        let limit = plan.file_limit();
        let mode = match limit {
            Some(limit) if limit.circular => EVENT_TRACE_FILE_MODE_CIRCULAR,
            _ => EVENT_TRACE_FILE_MODE_SEQUENTIAL,
        };
        let largest = plan.collectors.iter().map(|collector| collector.buffer_kb).max();
        let buffer_kb = largest.unwrap_or(0).clamp(REAL_TIME_BUFFER_KB.into(), LARGEST_BUFFER_KB);
        let megabytes = limit.map_or(0, |limit| limit.bytes.div_ceil(1 << 20));
        self.properties = Properties {
            buffer_kb: buffer_kb as u32,
            log_file_mode: mode | EVENT_TRACE_SYSTEM_LOGGER_MODE,
            flush_seconds: 0,
            file: Some(path.into()),
            maximum_file_mb: megabytes.try_into().unwrap_or(u32::MAX),
            ..Properties::default()
        };
        self.properties.size_buffers(plan, options.total_memory);
    }

    /// The keywords and providers that can be turned off and on.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let providers = self.providers.iter().filter(|provider| !provider.state_only);
        let keywords = self.keywords.iter().map(|keyword| keyword.0.as_str());
        keywords.chain(providers.map(|provider| provider.name.as_str()))
    }

    fn leave_out(&mut self, kind: &'static str, name: &str, reason: &'static str, strict: bool) {
        self.left_out.push(LeftOut { kind, name: name.into(), reason, strict });
    }

    fn add_kernel(&mut self, plan: &Plan, rate: u32) {
        for keyword in plan.system_keywords() {
            match kernel::keyword_mask(keyword) {
                Some(mask) => self.keywords.push((keyword.into(), mask)),
                None => self.leave_out("keyword", keyword, "its kernel flag is not known", false),
            }
        }
        let mut stacks = IndexSet::new();
        for stack in plan.stacks() {
            match kernel::stack_event(stack) {
                Some(event) => drop(stacks.insert(event)),
                None => {
                    self.leave_out("stack", stack, "the event of this stack is not known", false)
                }
            }
        }
        self.stacks.extend(stacks);
        if self.keywords.iter().any(|keyword| keyword.1 == EVENT_TRACE_FLAG_PROFILE) {
            self.sample_interval = Some((10_000_000 / rate.max(1)).clamp(INTERVALS.0, INTERVALS.1));
        }
        for collector in &plan.collectors {
            if collector.kind == CollectorKind::Heap {
                self.leave_out(
                    "heap collector",
                    &collector.name,
                    "heap collectors are not supported",
                    false,
                );
            }
            for tag in &collector.system.pool_tags {
                self.leave_out("pool tag", tag, "pool events are not filtered by tag", false);
            }
            for counter in &collector.counters {
                let sampled = counter.sampled.iter().map(|sampled| &sampled.0);
                for name in sampled.chain(&counter.counted) {
                    self.leave_out(
                        "counter",
                        name,
                        "hardware counters are not supported",
                        counter.strict,
                    );
                }
            }
        }
    }

    /// A second `EnableTraceEx2` would replace the first, so all uses of a provider become one
    /// that admits what any of them does.
    fn add_provider(&mut self, guid: Uuid, uses: &[&Provider]) {
        let lasting: Vec<_> = uses.iter().copied().filter(|one| !one.capture_state_only).collect();
        let enabling = if lasting.is_empty() { uses } else { &lasting };
        let stacked: Vec<_> = enabling.iter().copied().filter(|one| wants_stacks(one)).collect();
        let (level, keywords) = widest(enabling.iter().map(|one| (one.level, one.keywords)));

        let stack_scope = match shared(&stacked, |one| &one.stack_keywords) {
            Some(filter) => Some(*filter),
            None if stacked.is_empty() || stacked.len() == enabling.len() => None,
            None => {
                let (level, keywords) = widest(stacked.iter().map(|one| (one.level, one.keywords)));
                Some(KeywordFilter { filter_in: true, level, keywords })
            }
        };
        let programs = Some(&enabling[0].process_filter).filter(|&first| {
            !first.is_empty() && enabling.iter().all(|one| one.process_filter == *first)
        });
        let filters = [
            (EVENT_FILTER_TYPE_EXECUTABLE_NAME, programs.map(|names| by_programs(names))),
            (EVENT_FILTER_TYPE_EVENT_ID, shared(enabling, |one| &one.event_ids).map(by_ids)),
            (EVENT_FILTER_TYPE_EVENT_NAME, shared(enabling, |one| &one.event_names).map(by_names)),
            (EVENT_FILTER_TYPE_STACKWALK, shared(&stacked, |one| &one.stack_ids).map(by_ids)),
            (EVENT_FILTER_TYPE_STACKWALK_NAME, shared(&stacked, |o| &o.stack_names).map(by_names)),
            (EVENT_FILTER_TYPE_STACKWALK_LEVEL_KW, stack_scope.map(|scope| Some(by_scope(scope)))),
        ];

        let state = |of: fn(&Provider) -> Option<u64>| {
            uses.iter().filter_map(|one| of(one)).map(all_if_zero).reduce(|a, b| a | b)
        };
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let mut enable = Enable {
            name: uses[0].name.clone(),
            guid,
            level,
            keywords,
            properties: flag(!stacked.is_empty(), EVENT_ENABLE_PROPERTY_STACK_TRACE)
                | flag(uses.iter().any(|one| one.event_key), EVENT_ENABLE_PROPERTY_EVENT_KEY),
            filters: Vec::new(),
            state_only: lasting.is_empty(),
            state_on_start: state(|one| one.capture_state_on_start),
            state_on_stop: state(|one| one.capture_state_on_save),
        };
        for (kind, data) in filters {
            match data {
                Some(Some(data)) => enable.filters.push(Filter { kind, data }),
                Some(None) => {
                    let reason = "it is empty or too long for ETW";
                    self.leave_out("filter of", &enable.name, reason, false);
                }
                None => {}
            }
        }
        self.providers.push(enable);
    }
}

fn wants_stacks(provider: &Provider) -> bool {
    let Provider { stack, stack_ids, stack_names, stack_keywords, .. } = provider;
    *stack || stack_ids.is_some() || stack_names.is_some() || stack_keywords.is_some()
}

/// A profile's 0 means everything, which to a classic provider would mean nothing.
fn all_if_zero(keywords: u64) -> u64 {
    if keywords == 0 { u64::MAX } else { keywords }
}

fn widest(scopes: impl Iterator<Item = (u8, u64)>) -> (u8, u64) {
    scopes.fold((0, 0), |widest, (level, keywords)| {
        (widest.0.max(if level == 0 { u8::MAX } else { level }), widest.1 | all_if_zero(keywords))
    })
}

/// The filter that all of `uses` have.
fn shared<'a, T: PartialEq>(
    uses: &[&'a Provider],
    of: impl Fn(&'a Provider) -> &'a Option<T>,
) -> Option<&'a T> {
    let first = of(uses.first()?);
    first.as_ref().filter(|_| uses.iter().all(|one| of(one) == first))
}

fn by_programs(names: &str) -> Option<Vec<u8>> {
    let data: Vec<u8> = names.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect();
    (data.len() <= MAX_EVENT_FILTER_DATA_SIZE as usize).then_some(data)
}

/// `EVENT_FILTER_EVENT_ID`.
fn by_ids(filter: &wprp::Filter<u16>) -> Option<Vec<u8>> {
    let count = filter.listed.len();
    let words = [filter.filter_in.into(), count as u16].into_iter().chain(filter.listed.clone());
    let fits = (1..=MAX_EVENT_FILTER_EVENT_ID_COUNT as usize).contains(&count);
    fits.then(|| words.flat_map(u16::to_le_bytes).collect())
}

/// `EVENT_FILTER_EVENT_NAME`.
fn by_names(filter: &wprp::Filter<String>) -> Option<Vec<u8>> {
    let mut data =
        scope_fields(KeywordFilter { filter_in: filter.filter_in, level: 0, keywords: 0 });
    data.extend((filter.listed.len() as u16).to_le_bytes());
    data.extend(filter.listed.iter().flat_map(|name| name.bytes().chain([0])));
    let fits = !filter.listed.is_empty() && data.len() <= MAX_EVENT_FILTER_EVENT_NAME_SIZE as usize;
    fits.then_some(data)
}

/// `EVENT_FILTER_LEVEL_KW`, with its padding.
fn by_scope(filter: KeywordFilter) -> Vec<u8> {
    let mut data = scope_fields(filter);
    data.resize(data.len().next_multiple_of(8), 0);
    data
}

/// `MatchAnyKeyword`, `MatchAllKeyword`, `Level` and `FilterIn`.
fn scope_fields(filter: KeywordFilter) -> Vec<u8> {
    let (level, keywords) = widest([(filter.level, filter.keywords)].into_iter());
    [&keywords.to_le_bytes()[..], &[0; 8], &[level, filter.filter_in.into()]].concat()
}
