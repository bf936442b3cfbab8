//! The XML manifest that a .NET EventSource writes into the trace, in chunks.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_xml::{Document, Node};
use uuid::Uuid;

use super::{Carried, Extent, Field, Hint, MOST_FIELDS, Schema, ValueMap, event_name, shortened};
use crate::{Descriptor, Record};

/// In the order of their `TDH_IN_TYPE`s, from 1.
const IN_TYPES: &str = "UnicodeString AnsiString Int8 UInt8 Int16 UInt16 Int32 UInt32 Int64 UInt64 \
    Float Double Boolean Binary GUID Pointer FILETIME SYSTEMTIME SID HexInt32 HexInt64";

/// How many chunks there are, and this one's text.
pub type Chunk = (u16, Box<[u8]>);

#[derive(Default)]
pub struct Manifest {
    provider: String,
    /// By id: the name, and the template.
    events: FxHashMap<u16, (String, String)>,
    templates: FxHashMap<String, Vec<Field>>,
}

impl Carried {
    pub fn learn_manifest_chunk(&mut self, record: &Record) -> Option<()> {
        let mut cursor = record.cursor();
        let (total, number) = (cursor.skip(4)?.u16()?, cursor.u16()?);
        let provider = record.descriptor.provider;
        let key = (provider, record.pid.unwrap_or(0), number);
        self.manifest_chunks.insert(key, (total, cursor.rest.into()));
        self.manifests.remove(&provider);
        Some(())
    }

    fn manifest(&mut self, provider: Uuid) -> &Manifest {
        if !self.manifests.contains_key(&provider) {
            let manifest = self.manifest_text(provider).and_then(|text| Manifest::parse(&text));
            self.manifests.insert(provider, manifest.unwrap_or_default());
        }
        &self.manifests[&provider]
    }

    pub fn manifest_provider(&mut self, provider: Uuid) -> Option<String> {
        Some(self.manifest(provider).provider.clone()).filter(|name| !name.is_empty())
    }

    pub(super) fn manifest_event(&mut self, descriptor: &Descriptor) -> Option<Schema> {
        let (id, manifest) = (descriptor.id?, self.manifest(descriptor.provider));
        let (name, template) = manifest.events.get(&id)?;
        let fields = manifest.templates.get(template).cloned().unwrap_or_default();
        let top = (0..fields.len()).collect();
        Some(Schema { provider: manifest.provider.clone(), name: name.clone(), fields, top })
    }

    /// The longest whole one: a newer runtime only adds events and fields.
    fn manifest_text(&self, provider: Uuid) -> Option<String> {
        let all = (provider, 0, 0)..=(provider, u32::MAX, u16::MAX);
        let chunks: Vec<_> = self.manifest_chunks.range(all).collect();
        let whole =
            chunks.chunk_by(|a, b| a.0.1 == b.0.1).filter(|of| of.len() == usize::from(of[0].1.0));
        let longest =
            whole.max_by_key(|of| of.iter().map(|chunk| chunk.1.1.len()).sum::<usize>())?;
        let bytes = longest.iter().map(|chunk| &*chunk.1.1).collect::<Vec<_>>().concat();
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn elements<'a, 'x>(within: Node<'a, 'x>, tag: &'a str) -> impl Iterator<Item = Node<'a, 'x>> {
    within.descendants().filter(move |node| node.tag_name().name() == tag)
}

fn children<'a, 'x>(of: Node<'a, 'x>, tag: &'a str) -> impl Iterator<Item = Node<'a, 'x>> {
    of.children().filter(move |node| node.tag_name().name() == tag)
}

fn attribute<'a>(node: Node<'a, '_>, name: &str) -> &'a str {
    shortened(node.attribute(name).unwrap_or_default())
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

impl Manifest {
    fn parse(text: &str) -> Option<Self> {
        let document = Document::parse("", text.trim_end_matches('\0')).ok()?;
        let (root, provider) = (document.root(), elements(document.root(), "provider").next()?);
        let strings = elements(root, "string");
        let strings: FxHashMap<_, _> =
            strings.map(|string| (attribute(string, "id"), attribute(string, "value"))).collect();
        let mut maps = FxHashMap::default();
        for (tag, is_bit_map) in [("valueMap", false), ("bitMap", true)] {
            for map in elements(provider, tag) {
                let names = children(map, "map").filter_map(|entry| {
                    let id = attribute(entry, "message").strip_prefix("$(string.")?;
                    let name = strings.get(id.strip_suffix(')')?)?;
                    Some((number(attribute(entry, "value"))?, name.to_string()))
                });
                let names = names.collect();
                maps.insert(attribute(map, "name"), Arc::new(ValueMap { is_bit_map, names }));
            }
        }

        let events = elements(provider, "event").filter_map(|event| {
            let task = event.attribute("task").or(event.attribute("symbol")).unwrap_or_default();
            let name = event_name(shortened(task), attribute(event, "opcode"));
            Some((
                attribute(event, "value").parse().ok()?,
                (name, attribute(event, "template").into()),
            ))
        });
        let templates = elements(provider, "template");
        Some(Self {
            provider: attribute(provider, "name").into(),
            events: events.collect(),
            templates: templates
                .map(|of| (attribute(of, "tid").into(), fields(of, &maps)))
                .collect(),
        })
    }
}

fn fields(template: Node, maps: &FxHashMap<&str, Arc<ValueMap>>) -> Vec<Field> {
    let mut indexes = FxHashMap::default();
    let members = template.children().filter(|node| node.has_attribute("name")).enumerate();
    let field = |(index, data)| {
        let in_type = attribute(data, "inType").trim_start_matches("win:");
        let in_type = IN_TYPES.split(' ').position(|name| name == in_type).map_or(0, |at| at + 1);
        let extent = |name| {
            let text = Node::attribute(&data, name)?;
            text.parse().ok().map(Extent::Fixed).or(indexes.get(text).copied().map(Extent::Field))
        };
        let mut field = Field {
            count: extent("count"),
            length: extent("length"),
            map: maps.get(attribute(data, "map")).cloned(),
            ..Field::of_in_type(attribute(data, "name"), in_type as u16)
        };
        if attribute(data, "outType").starts_with("win:Hex") {
            field.show_as(Hint::Hex);
        }
        indexes.insert(attribute(data, "name"), index);
        field
    };
    members.take(MOST_FIELDS).map(field).collect()
}
