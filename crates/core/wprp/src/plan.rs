//! What a profile asks for, with its inheritance and references resolved.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! plain {
    ($($item:item)*) => {
        $(#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)] $item)*
    };
}

plain! {
    #[derive(Copy, Eq)]
    pub enum Detail {
        #[default]
        Verbose,
        Light,
    }

    #[derive(Copy, Eq)]
    pub enum Mode {
        #[default]
        File,
        Memory,
    }

    pub struct Profile {
        pub id: String,
        pub name: String,
        pub description: String,
        pub detail: Detail,
        pub mode: Mode,
        /// The one to take when only the file is named.
        pub default: bool,
        pub plan: Plan,
    }

    pub struct Plan {
        pub collectors: Vec<Collector>,
    }

    #[derive(Copy, Eq)]
    pub enum CollectorKind {
        System,
        #[default]
        Event,
        Heap,
    }

    /// One ETW session.
    pub struct Collector {
        pub kind: CollectorKind,
        pub name: String,
        pub buffer_kb: u64,
        pub buffers: Buffers,
        pub file_limit: Option<FileLimit>,
        /// The number of buckets, and the cache's size in KB.
        pub stack_caching: Option<(u64, u64)>,
        pub realtime: bool,
        pub system: SystemProvider,
        pub counters: Vec<HardwareCounter>,
        pub providers: Vec<Provider>,
        pub heap_processes: Vec<u32>,
    }

    #[derive(Copy)]
    pub struct Buffers {
        /// A count, or a percentage of the machine's memory.
        pub value: f64,
        pub percentage: bool,
        /// Caps the percentage.
        pub most_mb: Option<u64>,
    }

    #[derive(Copy, Eq)]
    pub struct FileLimit {
        pub bytes: u64,
        /// At the limit the oldest events go. Otherwise the recording ends.
        pub circular: bool,
    }

    /// Known names have WPR's spelling. A custom keyword or stack is its number in hex.
    pub struct SystemProvider {
        pub keywords: Vec<String>,
        pub stacks: Vec<String>,
        pub pool_tags: Vec<String>,
    }

    pub struct HardwareCounter {
        pub strict: bool,
        /// Counters that interrupt, each with its counts per sample if the profile gives that.
        pub sampled: Vec<(String, Option<u64>)>,
        /// Counters that are read at each of `events`.
        pub counted: Vec<String>,
        pub events: Vec<String>,
        pub last_branch: bool,
    }

    #[derive(Eq, Hash)]
    pub struct Provider {
        pub id: String,
        /// As written, but without a leading `*`.
        pub name: String,
        /// `None` for a plain name, which only the recording machine can look up.
        pub guid: Option<Uuid>,
        /// 0 admits every level.
        pub level: u8,
        /// 0 admits every keyword.
        pub keywords: u64,
        pub stack: bool,
        /// The recording must fail if this provider cannot start.
        pub strict: bool,
        pub non_paged_memory: bool,
        pub event_key: bool,
        pub capture_state_only: bool,
        pub capture_state_on_start: Option<u64>,
        pub capture_state_on_save: Option<u64>,
        pub capture_state_on_demand: Option<u64>,
        /// Executables' names, separated by semicolons.
        pub process_filter: String,
        pub event_ids: Option<Filter<u16>>,
        pub event_names: Option<Filter<String>>,
        pub stack_ids: Option<Filter<u16>>,
        pub stack_names: Option<Filter<String>>,
        pub stack_keywords: Option<KeywordFilter>,
    }

    #[derive(Eq, Hash)]
    pub struct Filter<T> {
        /// Whether the listed events are the ones kept, or the ones left out.
        pub filter_in: bool,
        pub listed: Vec<T>,
    }

    #[derive(Copy, Eq, Hash)]
    pub struct KeywordFilter {
        pub filter_in: bool,
        pub level: u8,
        pub keywords: u64,
    }
}

/// What a provider's filters look at.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventDescriptor<'a> {
    /// TraceLogging events and tracepoints have none, and pass the filters by id.
    pub id: Option<u16>,
    pub name: &'a str,
    pub level: u8,
    pub keywords: u64,
}

impl EventDescriptor<'_> {
    fn matches(&self, level: u8, keywords: u64) -> bool {
        (level == 0 || self.level <= level)
            && (keywords == 0 || self.keywords == 0 || self.keywords & keywords != 0)
    }

    fn passes(&self, ids: &Option<Filter<u16>>, names: &Option<Filter<String>>) -> bool {
        let by_id = ids.as_ref().zip(self.id);
        by_id.is_none_or(|(ids, id)| ids.listed.contains(&id) == ids.filter_in)
            && names.as_ref().is_none_or(|names| {
                names.listed.iter().any(|name| name == self.name) == names.filter_in
            })
    }
}

impl Provider {
    pub fn admits(&self, event: &EventDescriptor) -> bool {
        !self.capture_state_only
            && event.matches(self.level, self.keywords)
            && event.passes(&self.event_ids, &self.event_names)
    }

    /// A stack filter asks for stacks even where `Stack` is false.
    pub fn wants_stack(&self, event: &EventDescriptor) -> bool {
        let has_filter = self.stack_keywords.is_some()
            || self.stack_names.is_some()
            || self.stack_ids.is_some() && event.id.is_some();
        (self.stack || has_filter)
            && event.passes(&self.stack_ids, &self.stack_names)
            && self.stack_keywords.is_none_or(|filter| {
                event.matches(filter.level, filter.keywords) == filter.filter_in
            })
    }
}

/// The GUID that EventSource and TraceLogging derive from a provider's name.
pub fn guid_of_name(name: &str) -> Uuid {
    let namespace = 0x482C2DB2_C39047C8_87F81A15_BFC130FB_u128;
    let mut hash = sha1_smol::Sha1::from(namespace.to_be_bytes());
    name.to_uppercase().encode_utf16().for_each(|unit| hash.update(&unit.to_be_bytes()));
    let digest = hash.digest().bytes();
    let mut bytes: [u8; 16] = std::array::from_fn(|index| digest[index]);
    bytes[7] = bytes[7] & 0x0f | 0x50;
    Uuid::from_bytes_le(bytes)
}

impl Collector {
    /// The most that its buffers may take on a machine with `total_memory` bytes.
    pub fn buffer_bytes(&self, total_memory: u64) -> u64 {
        let Buffers { value, percentage, most_mb } = self.buffers;
        if percentage {
            let share = (total_memory as f64 * value / 100.0) as u64;
            share.min(most_mb.map_or(u64::MAX, |mb| mb.saturating_mul(1 << 20)))
        } else {
            (self.buffer_kb as f64 * 1024.0 * value) as u64
        }
    }

    fn merge(&mut self, other: Collector) {
        // Only to compare a percentage with a count.
        const TYPICAL_MEMORY: u64 = 16 << 30;
        if other.buffer_bytes(TYPICAL_MEMORY) > self.buffer_bytes(TYPICAL_MEMORY) {
            (self.buffer_kb, self.buffers) = (other.buffer_kb, other.buffers);
        }
        let limits = self.file_limit.into_iter().chain(other.file_limit);
        self.file_limit = limits.max_by_key(|limit| limit.bytes);
        self.stack_caching = self.stack_caching.max(other.stack_caching);
        self.realtime |= other.realtime;
        self.system.merge(other.system);
        self.counters.extend(other.counters);
        unite(&mut self.providers, other.providers);
        unite(&mut self.heap_processes, other.heap_processes);
    }
}

impl SystemProvider {
    pub(crate) fn merge(&mut self, other: SystemProvider) {
        unite(&mut self.keywords, other.keywords);
        unite(&mut self.stacks, other.stacks);
        unite(&mut self.pool_tags, other.pool_tags);
    }
}

pub(crate) fn unite<T: Eq + std::hash::Hash>(list: &mut Vec<T>, more: Vec<T>) {
    *list = distinct(list.drain(..).chain(more));
}

fn distinct<T: Eq + std::hash::Hash>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<IndexSet<T>>().into_iter().collect()
}

impl Plan {
    /// Adds what `other` asks for. Collectors of one name become one, as do all system collectors.
    pub fn merge(&mut self, other: Plan) {
        for collector in other.collectors {
            let same = self.collectors.iter_mut().find(|own| {
                own.kind == collector.kind
                    && (own.kind == CollectorKind::System || own.name == collector.name)
            });
            match same {
                Some(own) => own.merge(collector),
                None => self.collectors.push(collector),
            }
        }
    }

    pub fn system_keywords(&self) -> Vec<&str> {
        distinct(self.collectors.iter().flat_map(|c| &c.system.keywords).map(String::as_str))
    }

    pub fn stacks(&self) -> Vec<&str> {
        distinct(self.collectors.iter().flat_map(|c| &c.system.stacks).map(String::as_str))
    }

    /// One provider can come several times, with different keywords or stacks.
    pub fn providers(&self) -> Vec<&Provider> {
        distinct(self.collectors.iter().flat_map(|collector| &collector.providers))
    }

    pub fn buffer_bytes(&self, total_memory: u64) -> u64 {
        let sizes = self.collectors.iter().map(|collector| collector.buffer_bytes(total_memory));
        sizes.fold(0, u64::saturating_add)
    }

    /// The limit for one file that holds the events of all collectors: the sum of theirs.
    pub fn file_limit(&self) -> Option<FileLimit> {
        let limits = self.collectors.iter().filter_map(|collector| collector.file_limit);
        limits.reduce(|a, b| FileLimit {
            bytes: a.bytes.saturating_add(b.bytes),
            circular: a.circular || b.circular,
        })
    }
}
