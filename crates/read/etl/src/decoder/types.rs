//! The event types of a trace: their names in the model, and their layouts.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_model::{EventType, Interner, TypeId};
use uuid::Uuid;

use crate::Descriptor;
use crate::cursor::Cursor;
use crate::providers::RecordKind;
use crate::record::TypeKey;
use crate::schema::{Carried, Schema, provider_name, shortened};

pub struct KnownType {
    pub id: TypeId,
    /// It has no fields where the layout is unknown.
    pub schema: Schema,
    /// How many records of this type have become events.
    pub events: u64,
}

#[derive(Default)]
pub struct Types {
    known: IndexMap<TypeKey, KnownType, FxBuildHasher>,
    provider_names: FxHashMap<Uuid, String>,
}

impl Types {
    /// `traits` is the extended item in which a provider names itself.
    pub fn name_provider(&mut self, provider: Uuid, traits: &[u8]) {
        let name = Cursor::new(traits).skip(2).map(|rest| shortened(&rest.text()).to_string());
        self.provider_names.extend(name.filter(|name| !name.is_empty()).map(|n| (provider, n)));
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut TypeId> {
        self.known.values_mut().map(|known| &mut known.id)
    }

    #[inline]
    pub fn of(
        &mut self,
        key: TypeKey,
        own_schema: &[u8],
        traits: &[u8],
        carried: &mut Carried,
        names: &mut Interner,
    ) -> &mut KnownType {
        let index = self.known.get_index_of(&key).unwrap_or_else(|| {
            self.name_provider(key.descriptor.provider, traits);
            let known = self.describe(&key.descriptor, own_schema, carried, names);
            self.known.insert_full(key, known).0
        });
        &mut self.known[index]
    }

    #[cold]
    fn describe(
        &self,
        descriptor: &Descriptor,
        own_schema: &[u8],
        carried: &mut Carried,
        names: &mut Interner,
    ) -> KnownType {
        let Descriptor { provider: guid, id, opcode, .. } = *descriptor;
        let schema = carried.schema(descriptor, own_schema).unwrap_or_default();
        let provider = provider_name(guid)
            .or(self.provider_names.get(&guid).map(String::as_str))
            .or(Some(schema.provider.as_str()).filter(|name| !name.is_empty()))
            .map(String::from)
            .or_else(|| carried.manifest_provider(guid))
            .unwrap_or_else(|| guid.to_string());
        let name = match id {
            _ if !schema.name.is_empty() => schema.name.clone(),
            Some(id) => format!("EventID({id})"),
            None => format!("Opcode({opcode})"),
        };
        let id = names.event_type(EventType {
            provider,
            name,
            guid: Some(guid),
            id: id.map(u32::from),
            opcode: Some(opcode),
            is_sample: RecordKind::of(descriptor) == RecordKind::Sample,
            ..EventType::default()
        });
        KnownType { id, schema, events: 0 }
    }
}
