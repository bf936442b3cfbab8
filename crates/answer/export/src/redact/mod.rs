//! Passes on only what is known to be safe to share: numbers, the names of code, and plain words.
//!
//! It sits between the source and the export, so no format can leak what it removes. Strings are
//! interned anew, so one that nothing here has looked at cannot get through.

mod labels;
mod paths;

use std::sync::Arc;

use anyhow::Result;
use labels::{Labels, Named};
use paths::{Folders, SEPARATORS, base_name, without_folders};
use stackloom_model::*;

const HOME_FOLDERS: [&str; 3] = ["home", "users", "documents and settings"];
const NOTES_REMOVED: &str = "the original trace has notes, which --redact has removed";

pub struct Redacted {
    source: Box<dyn Source>,
    header: Header,
    original: Tables,
    /// Only strings get new ids, since one string can be both a path and a name.
    strings: Interner,
    labels: Labels,
    folders: Folders,
    has_removed_notes: bool,
    spare_bytes: Vec<u8>,
}

impl Redacted {
    /// `user` is one name to remove besides those that the trace shows.
    pub fn new(source: Box<dyn Source>, user: &str) -> Self {
        let mut labels = Labels::default();
        let old = source.header();
        labels.learn_private(old.host.split('.').next().unwrap_or_default());
        labels.learn_private(user);
        learn_users(&old.command, &mut labels);
        let header = Header {
            format: old.format,
            capture: old.capture,
            id: old.id,
            clock: old.clock,
            start: old.start,
            sample_period: old.sample_period,
            announces_all: old.announces_all,
            trigger: old.trigger.as_ref().map(|trigger| redact_trigger(trigger, &mut labels)),
            ..Header::default()
        };
        Self {
            source,
            header,
            original: Tables::initial(),
            strings: Interner::default(),
            labels,
            folders: Folders::default(),
            has_removed_notes: false,
            spare_bytes: Vec::new(),
        }
    }

    /// The name that a mark has in what this gives.
    pub fn mark_name(&mut self, original: &str) -> String {
        self.labels.label(Named::Mark, original).into()
    }

    /// The same for a request.
    pub fn name_of_request(&mut self, original: &str) -> String {
        self.labels.request(original)
    }

    fn label(&mut self, named: Named, id: &mut StringId) {
        *id = self.strings.string(self.labels.label(named, &self.original[*id]));
    }

    fn request_name(&mut self, id: &mut StringId) {
        *id = self.strings.string(&self.labels.request(&self.original[*id]));
    }

    fn path(&mut self, id: &mut StringId) {
        *id = self.strings.string(&self.folders.path(&self.original[*id], &mut self.labels));
    }

    fn symbol(&mut self, id: &mut StringId) {
        *id = self.strings.string(&without_folders(&self.original[*id]));
    }

    fn definitions(&mut self, rows: &mut Tables) {
        let known_functions = self.original.functions.len();
        self.original.extend(rows);
        // Whose code a function is has to be settled while its path can still tell.
        OwnCode::default().settle(&mut self.original, known_functions);
        rows.functions.copy_from_slice(&self.original.functions[known_functions..]);
        rows.strings.drain(..).for_each(|text| learn_users(&text, &mut self.labels));

        rows.modules.iter_mut().for_each(|module| self.module(module));
        rows.functions.iter_mut().for_each(|function| self.function(function));
        for thread in &mut rows.threads {
            self.label(Named::Thread, &mut thread.process);
            self.label(Named::Thread, &mut thread.name);
        }
        for task in &mut rows.tasks {
            self.label(Named::Task, &mut task.name);
            self.symbol(&mut task.coroutine);
        }
        for event_type in &mut rows.types {
            let is_present = event_type.layout == Layout::Present;
            *event_type = Arc::new(EventType {
                provider: without_folders(&event_type.provider),
                name: without_folders(&event_type.name),
                layout: if is_present { Layout::Present } else { Layout::Tagged },
                attributes: Vec::new(),
                ..EventType::clone(event_type)
            });
        }
    }

    fn module(&mut self, module: &mut Module) {
        let name = base_name(&self.original[module.name], &mut self.labels);
        self.labels.learn_code(&name);
        module.name = self.strings.string(&name);
        self.path(&mut module.path);
        let build_id = &self.original[module.build_id];
        let is_hex = build_id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        module.build_id = self.strings.string(if is_hex { build_id } else { "" });
    }

    fn function(&mut self, function: &mut Function) {
        let name = &self.original[function.name];
        let name = match name.rsplit_once("+0x").filter(|_| function.unnamed) {
            Some((module, offset)) => format!("{}+0x{offset}", base_name(module, &mut self.labels)),
            None => without_folders(name),
        };
        if function.is_own() {
            self.labels.learn_code(&name);
        }
        function.name = self.strings.string(&name);
        self.path(&mut function.file);
    }

    fn event(&mut self, event: &mut Event, bytes: &[u8]) {
        let is_request = event.kind.is_request();
        match &mut event.kind {
            Kind::ProcessStart { command, .. } => *command = StringId::NONE,
            Kind::Outbound { operation, peer, .. } => {
                self.request_name(operation);
                self.label(Named::Peer, peer);
            }
            // A socket's path cannot be told from a file's.
            Kind::WaitTarget { name } => self.label(Named::Target, name),
            Kind::Mark { name, .. } if is_request => self.request_name(name),
            Kind::Mark { name, .. } => self.label(Named::Mark, name),
            _ => {}
        }
        let (layout, payload) = (&self.original[event.event_type].layout, event.payload.of(bytes));
        let start = self.spare_bytes.len();
        if *layout == Layout::Present {
            self.spare_bytes.extend_from_slice(payload);
        } else {
            // Text and bytes can hold anything. A schema names the fields, but for those of a mark.
            let is_mark = matches!(event.kind, Kind::Mark { .. });
            for (name, value) in Fields::new(layout, payload) {
                if value.as_u64().is_some() || matches!(value, Value::Float(_)) {
                    let name = if is_mark { self.labels.label(Named::Field, name) } else { name };
                    Tagged(&mut self.spare_bytes).put(name, &value);
                }
            }
        }
        event.payload =
            ByteRange { start: start as u32, len: (self.spare_bytes.len() - start) as u32 };
        event.attributes = ByteRange::default();
    }
}

/// A rule is a kind, then perhaps a name after `:`, then perhaps a threshold after `>`.
fn redact_trigger(trigger: &Trigger, labels: &mut Labels) -> Trigger {
    let is_threshold = |(_, threshold): &(&str, &str)| {
        let unit = threshold.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
        unit.len() < threshold.len() && unit.len() <= "MiB".len()
    };
    let split = trigger.rule.rsplit_once('>').filter(is_threshold);
    let what = split.map_or(&*trigger.rule, |(what, _)| what);
    let mut rule = match what.strip_prefix("mark:") {
        Some(name) => format!("mark:{}", labels.label(Named::Mark, name)),
        None => match what.strip_prefix("request:") {
            Some(name) => format!("request:{}", labels.request(name)),
            None => labels.label(Named::Mark, what).into(),
        },
    };
    rule.extend(split.map(|(_, threshold)| format!(">{threshold}")));
    let range = trigger.range.as_ref().map(|name| match what.starts_with("request") {
        true => labels.request(name),
        false => labels.label(Named::Mark, name).into(),
    });
    let &Trigger { pid, tid, from, to, .. } = trigger;
    Trigger { rule, range, pid, tid, from, to }
}

/// A user's name is what follows `/home/` or `\Users\` at the start of a path. It is then kept out
/// of base names too.
fn learn_users(text: &str, labels: &mut Labels) {
    let mut parts = text.split(SEPARATORS);
    let mut before = parts.next().unwrap_or_default();
    while let Some(part) = parts.next() {
        let is_top = before.is_empty()
            || before.ends_with([':', ' ', '"', '='])
            || before.starts_with("HarddiskVolume");
        if is_top && HOME_FOLDERS.iter().any(|home| part.eq_ignore_ascii_case(home)) {
            labels.learn_private(parts.clone().next().unwrap_or_default());
        }
        before = part;
    }
}

impl Source for Redacted {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let progress = self.source.read(batch)?;
        self.definitions(&mut batch.definitions);
        self.spare_bytes.clear();
        for event in &mut batch.events {
            self.event(event, &batch.bytes);
        }
        std::mem::swap(&mut batch.bytes, &mut self.spare_bytes);
        // A note is free text, which quotes paths and the program's own words.
        let had_notes = !std::mem::take(&mut batch.notes).is_empty();
        if had_notes && !std::mem::replace(&mut self.has_removed_notes, true) {
            batch.notes.push(NOTES_REMOVED.into());
        }
        self.strings.flush(&mut batch.definitions);
        Ok(progress)
    }

    fn narrow(&mut self, from: Nanos, to: Nanos) {
        self.source.narrow(from, to);
    }
}
