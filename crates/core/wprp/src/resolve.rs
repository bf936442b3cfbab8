//! Follows `Base` and the references by id.
//!
//! A definition is built by applying its chain of bases, oldest first, to an empty value.

use std::cell::Cell;
use std::collections::HashSet;
use std::hash::Hash;

use anyhow::Result;
use indexmap::IndexMap;
use uuid::Uuid;

use crate::document::Element;
use crate::plan::*;
use crate::vocabulary::suggestion;

const MAX_BASES: usize = 64;
const MAX_SETTINGS: usize = 256;
/// Inheritance lets a small file describe a huge plan.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Set,
    Add,
    Remove,
}

fn operation(element: &Element) -> Result<Operation> {
    let choices = [("Set", Operation::Set), ("Add", Operation::Add), ("Remove", Operation::Remove)];
    Ok(element.choice("Operation", &choices)?.unwrap_or(Operation::Set))
}

/// Definitions by tag and id, in the file's order.
type Definitions<'a> = IndexMap<(&'a str, &'a str), &'a Element>;

fn gather<'a>(parent: &'a Element, definitions: &mut Definitions<'a>) -> Result<()> {
    for element in &parent.children {
        if element.tag.ends_with("Collector")
            || element.tag.ends_with("Provider")
            || matches!(element.tag, "HardwareCounter" | "Profile")
        {
            let (tag, id) = (element.tag, element.required("Id")?);
            // Profiles often spell out the same provider, each within itself.
            if parent.tag != "Profiles" {
                definitions.entry((tag, id)).or_insert(element);
            } else if let Some(first) = definitions.insert((tag, id), element) {
                return Err(element.error(format!(
                    "duplicate {tag} id \"{id}\" at line {}, first defined at line {}; \
                     rename or remove one of them",
                    element.line, first.line
                )));
            }
        }
        gather(element, definitions)?;
    }
    Ok(())
}

pub struct Resolver<'a> {
    own: Definitions<'a>,
    /// What WPR defines itself, and any file may refer to.
    ambient: Definitions<'a>,
    expanded_bytes: Cell<usize>,
}

/// A collector within one profile, while derived profiles can still change it.
struct CollectorUse {
    collector: Collector,
    providers: IndexMap<String, Provider>,
    heap_providers: IndexMap<String, Vec<u32>>,
}

impl<'a> Resolver<'a> {
    pub fn new(root: &'a Element, ambient_root: &'a Element) -> Result<Self> {
        let (mut own, mut ambient) = Default::default();
        gather(root, &mut own)?;
        gather(ambient_root, &mut ambient)?;
        Ok(Self { own, ambient, expanded_bytes: Cell::new(0) })
    }

    pub fn profiles(&self) -> Result<Vec<Profile>> {
        let profiles = self.own.values().filter(|element| element.tag == "Profile");
        profiles.map(|element| self.profile(element)).collect()
    }

    fn find(&self, tag: &'a str, id: &'a str, user: &Element) -> Result<&'a Element> {
        // A file may redefine a built-in id on the base of the built-in one.
        let own = self.own.get(&(tag, id)).filter(|found| !std::ptr::eq(**found, user));
        let found = own.or(self.ambient.get(&(tag, id))).or(self.own.get(&(tag, id)));
        found.copied().ok_or_else(|| {
            let known = self.own.keys().chain(self.ambient.keys());
            let hint = suggestion(id, known.filter(|key| key.0 == tag).map(|key| key.1));
            user.error(format!("no {tag} has the id \"{id}\"{hint}"))
        })
    }

    /// The oldest base first. `element` is a definition, or a reference such as
    /// `<EventProviderId>`, which then comes last because it can override settings.
    fn lineage(&self, element: &'a Element) -> Result<Vec<&'a Element>> {
        let mut chain = vec![element];
        let mut last = element;
        if let Some(tag) = element.tag.strip_suffix("Id") {
            last = self.find(tag, element.required("Value")?, element)?;
            chain.push(last);
        }
        while let Some(id) = last.text("Base") {
            let base = self.find(last.tag, id, last)?;
            if chain.iter().any(|seen| std::ptr::eq(*seen, base)) {
                return Err(last.error(format!("the Base \"{id}\" leads in a circle")));
            }
            if chain.len() > MAX_BASES {
                return Err(element.error(format!("more than {MAX_BASES} bases follow each other")));
            }
            chain.push(base);
            last = base;
        }
        if let Some(crowded) = chain.iter().find(|link| link.children.len() > MAX_SETTINGS) {
            return Err(
                crowded.error(format!("a definition can have at most {MAX_SETTINGS} children"))
            );
        }
        let bytes = chain.iter().map(|link| link.weight).sum::<usize>();
        self.expanded_bytes.set(self.expanded_bytes.get() + bytes);
        if self.expanded_bytes.get() > MAX_EXPANDED_BYTES {
            let limit = MAX_EXPANDED_BYTES >> 20;
            return Err(element.error(format!("the profiles expand to more than {limit} MB")));
        }
        chain.reverse();
        Ok(chain)
    }

    fn profile(&self, element: &'a Element) -> Result<Profile> {
        let mut profile = Profile { id: element.required("Id")?.into(), ..Profile::default() };
        element.flag("Default", &mut profile.default)?;
        let (mut uses, mut strict) = (IndexMap::new(), false);
        for link in self.lineage(element)? {
            assign(&mut profile.name, link.text("Name"));
            assign(&mut profile.description, link.text("Description"));
            let details = [("Verbose", Detail::Verbose), ("Light", Detail::Light)];
            assign(&mut profile.detail, link.choice("DetailLevel", &details)?);
            let modes = [("File", Mode::File), ("Memory", Mode::Memory)];
            assign(&mut profile.mode, link.choice("LoggingMode", &modes)?);
            link.flag("Strict", &mut strict)?;
            for list in link.children.iter().filter(|child| child.tag == "Collectors") {
                self.apply_collectors(list, &mut uses)?;
            }
        }
        if profile.name.is_empty() {
            element.required("Name")?;
        }
        for CollectorUse { mut collector, providers, heap_providers } in uses.into_values() {
            collector.providers = providers.into_values().collect();
            collector.providers.iter_mut().for_each(|provider| provider.strict |= strict);
            collector.heap_processes = heap_providers.into_values().flatten().collect();
            profile.plan.collectors.push(collector);
        }
        Ok(profile)
    }

    fn apply_collectors(
        &self,
        list: &'a Element,
        uses: &mut IndexMap<(&'a str, &'a str), CollectorUse>,
    ) -> Result<()> {
        const MAX_COLLECTORS: usize = 64;
        let operation = operation(list)?;
        if operation == Operation::Set {
            uses.clear();
        }
        for reference in &list.children {
            let key = (reference.tag, reference.required("Value")?);
            let collector = self.collector(reference)?;
            if operation == Operation::Remove {
                uses.shift_remove(&key);
                continue;
            }
            let (providers, heap_providers) = Default::default();
            let used =
                uses.entry(key).or_insert(CollectorUse { collector, providers, heap_providers });
            self.apply_reference(reference, used)?;
            if uses.len() > MAX_COLLECTORS {
                let cause = format!("a profile can have at most {MAX_COLLECTORS} collectors");
                return Err(reference.error(cause));
            }
        }
        Ok(())
    }

    /// As defined, without what `reference` adds.
    fn collector(&self, reference: &'a Element) -> Result<Collector> {
        let kind = match reference.tag {
            "SystemCollectorId" => CollectorKind::System,
            "EventCollectorId" => CollectorKind::Event,
            _ => CollectorKind::Heap,
        };
        let buffers = Buffers { value: 64.0, ..Buffers::default() };
        let name = reference.required("Value")?.into();
        let mut collector =
            Collector { kind, name, buffer_kb: 1024, buffers, ..Default::default() };
        for link in self.lineage(reference)?.iter().filter(|link| link.tag != reference.tag) {
            assign(&mut collector.name, link.text("Name"));
            link.flag("Realtime", &mut collector.realtime)?;
            link.children.iter().try_for_each(|child| apply_setting(child, &mut collector))?;
        }
        Ok(collector)
    }

    fn apply_reference(&self, reference: &'a Element, used: &mut CollectorUse) -> Result<()> {
        let (mut system, mut counters) = (None::<SystemProvider>, Vec::new());
        for child in &reference.children {
            match child.tag {
                "SystemProviderId" | "SystemProvider" => {
                    system.get_or_insert_default().merge(self.system_provider(child)?);
                }
                "HardwareCounterId" | "HardwareCounter" => counters.push(self.counter(child)?),
                "EventProviders" => {
                    edit_members(child, &mut used.providers, |member| self.provider(member))?;
                }
                "HeapEventProviders" => {
                    edit_members(child, &mut used.heap_providers, |member| self.heap(member))?;
                }
                _ => apply_setting(child, &mut used.collector)?,
            }
        }
        assign(&mut used.collector.system, system);
        assign(&mut used.collector.counters, Some(counters).filter(|list| !list.is_empty()));
        Ok(())
    }

    fn system_provider(&self, element: &'a Element) -> Result<SystemProvider> {
        let mut provider = SystemProvider::default();
        for list in self.lineage(element)?.iter().flat_map(|link| &link.children) {
            let names = match list.tag {
                "Keywords" => &mut provider.keywords,
                "Stacks" => &mut provider.stacks,
                _ => &mut provider.pool_tags,
            };
            edit_list(list, names, |item| match item.tag {
                "CustomKeyword" | "CustomStack" => Ok(format!("{:#x}", item.value::<u64>()?)),
                _ => text_value(item),
            })?;
        }
        Ok(provider)
    }

    fn counter(&self, element: &'a Element) -> Result<HardwareCounter> {
        let mut counter = HardwareCounter::default();
        for link in self.lineage(element)? {
            link.flag("Strict", &mut counter.strict)?;
            for list in &link.children {
                match list.tag {
                    "SampledCounters" => edit_list(list, &mut counter.sampled, |item| {
                        Ok((text_value(item)?, item.number("Interval")?))
                    })?,
                    "Counters" => edit_list(list, &mut counter.counted, text_value)?,
                    "Events" => edit_list(list, &mut counter.events, text_value)?,
                    _ => counter.last_branch = true,
                }
            }
        }
        Ok(counter)
    }

    fn heap(&self, element: &'a Element) -> Result<Vec<u32>> {
        let mut processes = Vec::new();
        for list in self.lineage(element)?.iter().flat_map(|link| &link.children) {
            edit_list(list, &mut processes, Element::value)?;
        }
        Ok(processes)
    }

    fn provider(&self, element: &'a Element) -> Result<Provider> {
        let mut provider = Provider::default();
        let mut definition = element;
        for link in self.lineage(element)? {
            if let Some(id) = link.text("Id") {
                (provider.id, definition) = (id.into(), link);
            }
            if let Some(name) = link.text("Name") {
                let hashed = name.strip_prefix('*').filter(|name| !name.starts_with(':'));
                provider.guid = hashed.map(guid_of_name).or(Uuid::parse_str(name).ok());
                provider.name = hashed.unwrap_or(name).into();
            }
            assign(&mut provider.level, link.number::<u8>("Level")?);
            assign(&mut provider.process_filter, link.text("ProcessExeFilter"));
            link.flag("Stack", &mut provider.stack)?;
            link.flag("Strict", &mut provider.strict)?;
            link.flag("NonPagedMemory", &mut provider.non_paged_memory)?;
            link.flag("EventKey", &mut provider.event_key)?;
            link.flag("CaptureStateOnly", &mut provider.capture_state_only)?;
            link.children.iter().try_for_each(|list| apply_provider_list(list, &mut provider))?;
        }
        if provider.name.is_empty() {
            definition.required("Name")?;
        }
        Ok(provider)
    }
}

fn apply_provider_list(list: &Element, provider: &mut Provider) -> Result<()> {
    match list.tag {
        "Keywords" => edit_mask(list, &mut provider.keywords),
        "CaptureStateOnStart" => {
            edit_mask(list, provider.capture_state_on_start.get_or_insert_default())
        }
        "CaptureStateOnSave" => {
            edit_mask(list, provider.capture_state_on_save.get_or_insert_default())
        }
        "CaptureStateOnDemand" => {
            edit_mask(list, provider.capture_state_on_demand.get_or_insert_default())
        }
        "EventFilters" => edit_filter(list, &mut provider.event_ids, Element::value),
        "StackFilters" => edit_filter(list, &mut provider.stack_ids, Element::value),
        "EventNameFilters" => edit_filter(list, &mut provider.event_names, text_value),
        "StackEventNameFilters" => edit_filter(list, &mut provider.stack_names, text_value),
        "StackKeywordLevelFilter" => {
            let admitting = KeywordFilter { filter_in: true, ..KeywordFilter::default() };
            let filter = provider.stack_keywords.get_or_insert(admitting);
            list.flag("FilterIn", &mut filter.filter_in)?;
            assign(&mut filter.level, list.number::<u8>("Level")?);
            edit_mask(list, &mut filter.keywords)
        }
        _ => Ok(()),
    }
}

fn apply_setting(setting: &Element, collector: &mut Collector) -> Result<()> {
    match setting.tag {
        "BufferSize" => {
            collector.buffer_kb = edit_amount(setting, collector.buffer_kb as f64)? as u64;
        }
        "Buffers" => {
            let buffers = &mut collector.buffers;
            if operation(setting)? == Operation::Set {
                *buffers = Buffers::default();
            }
            buffers.value = edit_amount(setting, buffers.value)?;
            setting.flag("PercentageOfTotalMemory", &mut buffers.percentage)?;
            buffers.most_mb = setting.number("MaximumBufferSpace")?.or(buffers.most_mb);
        }
        "MaximumFileSize" => {
            let modes = [("Circular", true), ("Sequential", false), ("NewFile", false)];
            let circular = setting.choice("FileMode", &modes)?.unwrap_or(false);
            let bytes = setting.value::<u64>()?.saturating_mul(1 << 20);
            collector.file_limit = (bytes > 0).then_some(FileLimit { bytes, circular });
        }
        "StackCaching" => {
            let sizes = setting.number("BucketCount")?.zip(setting.number("CacheSize")?);
            collector.stack_caching = sizes;
        }
        _ => {}
    }
    Ok(())
}

fn assign<T>(field: &mut T, stated: Option<impl Into<T>>) {
    if let Some(value) = stated {
        *field = value.into();
    }
}

fn text_value(item: &Element) -> Result<String> {
    Ok(item.required("Value")?.into())
}

fn edit_amount(setting: &Element, inherited: f64) -> Result<f64> {
    let amount = setting.required("Value")?.parse::<f64>().ok();
    let amount = amount.filter(|amount| (0.0..=1e9).contains(amount));
    let amount = amount.ok_or_else(|| setting.invalid("Value", "a number such as 64 or 1.5"))?;
    Ok(match operation(setting)? {
        Operation::Set => amount,
        Operation::Add => inherited + amount,
        Operation::Remove => (inherited - amount).max(0.0),
    })
}

fn edit_mask(list: &Element, mask: &mut u64) -> Result<()> {
    let mut values = list.children.iter().map(Element::value::<u64>);
    let listed = values.try_fold(0, |all, value| value.map(|value| all | value))?;
    *mask = match operation(list)? {
        Operation::Set => listed,
        Operation::Add => *mask | listed,
        // No keyword at all means every keyword.
        Operation::Remove if *mask == 0 => !listed,
        Operation::Remove => *mask & !listed,
    };
    Ok(())
}

fn edit_list<T: Eq + Hash>(
    list: &Element,
    items: &mut Vec<T>,
    read: impl Fn(&Element) -> Result<T>,
) -> Result<()> {
    let listed = list.children.iter().map(read).collect::<Result<Vec<_>>>()?;
    match operation(list)? {
        Operation::Remove => {
            let listed: HashSet<_> = listed.into_iter().collect();
            items.retain(|item| !listed.contains(item));
            return Ok(());
        }
        Operation::Set => items.clear(),
        Operation::Add => {}
    }
    unite(items, listed);
    Ok(())
}

fn edit_filter<T: Eq + Hash>(
    list: &Element,
    filter: &mut Option<Filter<T>>,
    read: impl Fn(&Element) -> Result<T>,
) -> Result<()> {
    let filter = filter.get_or_insert(Filter { filter_in: true, listed: Vec::new() });
    list.flag("FilterIn", &mut filter.filter_in)?;
    edit_list(list, &mut filter.listed, read)
}

/// Edits a list of references, or of definitions made in place, by their ids.
fn edit_members<'a, T>(
    list: &'a Element,
    members: &mut IndexMap<String, T>,
    build: impl Fn(&'a Element) -> Result<T>,
) -> Result<()> {
    let mut listed = Vec::new();
    for member in &list.children {
        let id = member.required(if member.tag.ends_with("Id") { "Value" } else { "Id" })?;
        listed.push((id.to_string(), build(member)?));
    }
    match operation(list)? {
        Operation::Set => *members = listed.into_iter().collect(),
        Operation::Add => members.extend(listed),
        Operation::Remove => listed.iter().for_each(|(id, _)| _ = members.swap_remove(id)),
    }
    Ok(())
}
