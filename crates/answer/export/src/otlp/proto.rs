//! The fields that are written of `opentelemetry.proto.profiles.v1development`, as of 1.10.

use prost::{Message, Oneof};

#[derive(Message)]
pub struct ExportProfilesServiceRequest {
    #[prost(message, repeated, tag = 1)]
    pub resource_profiles: Vec<ResourceProfiles>,
    #[prost(message, required, tag = 2)]
    pub dictionary: ProfilesDictionary,
}

/// The first row of each table is its empty value.
#[derive(Message)]
pub struct ProfilesDictionary {
    #[prost(message, repeated, tag = 1)]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 2)]
    pub locations: Vec<Location>,
    #[prost(message, repeated, tag = 3)]
    pub functions: Vec<Function>,
    #[prost(message, repeated, tag = 4)]
    pub links: Vec<Link>,
    #[prost(string, repeated, tag = 5)]
    pub strings: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    pub attributes: Vec<KeyValueAndUnit>,
    #[prost(message, repeated, tag = 7)]
    pub stacks: Vec<Stack>,
}

#[derive(Message)]
pub struct ResourceProfiles {
    #[prost(message, required, tag = 1)]
    pub resource: Resource,
    #[prost(message, repeated, tag = 2)]
    pub scope_profiles: Vec<ScopeProfiles>,
}

#[derive(Message)]
pub struct Resource {
    #[prost(message, repeated, tag = 1)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct ScopeProfiles {
    #[prost(message, required, tag = 1)]
    pub scope: InstrumentationScope,
    #[prost(message, repeated, tag = 2)]
    pub profiles: Vec<Profile>,
}

#[derive(Message)]
pub struct InstrumentationScope {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Message)]
pub struct Profile {
    #[prost(message, required, tag = 1)]
    pub sample_type: ValueType,
    #[prost(message, repeated, tag = 2)]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = 3)]
    pub time_unix_nano: u64,
    #[prost(uint64, tag = 4)]
    pub duration_nano: u64,
    #[prost(message, optional, tag = 5)]
    pub period_type: Option<ValueType>,
    #[prost(uint64, tag = 6)]
    pub period: u64,
    #[prost(bytes, tag = 7)]
    pub profile_id: Vec<u8>,
    #[prost(uint32, repeated, tag = 11)]
    pub attributes: Vec<u32>,
}

#[derive(Message)]
pub struct ValueType {
    #[prost(uint32, tag = 1)]
    pub kind: u32,
    #[prost(uint32, tag = 2)]
    pub unit: u32,
}

#[derive(Message)]
pub struct Sample {
    #[prost(uint32, tag = 1)]
    pub stack: u32,
    #[prost(uint32, repeated, tag = 2)]
    pub attributes: Vec<u32>,
    #[prost(uint32, tag = 3)]
    pub link: u32,
    #[prost(int64, repeated, tag = 4)]
    pub values: Vec<i64>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Mapping {
    #[prost(uint32, tag = 4)]
    pub file: u32,
    #[prost(uint32, repeated, tag = 5)]
    pub attributes: Vec<u32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Stack {
    /// Leaf first.
    #[prost(uint32, repeated, tag = 1)]
    pub locations: Vec<u32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Location {
    #[prost(uint32, tag = 1)]
    pub mapping: u32,
    #[prost(message, repeated, tag = 3)]
    pub lines: Vec<Line>,
    #[prost(uint32, repeated, tag = 4)]
    pub attributes: Vec<u32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(uint32, tag = 1)]
    pub function: u32,
    #[prost(uint32, tag = 2)]
    pub line: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Function {
    #[prost(uint32, tag = 1)]
    pub name: u32,
    #[prost(uint32, tag = 3)]
    pub file: u32,
    #[prost(uint32, tag = 4)]
    pub start_line: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Link {
    #[prost(bytes, tag = 1)]
    pub trace_id: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub span_id: Vec<u8>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct KeyValueAndUnit {
    #[prost(uint32, tag = 1)]
    pub key: u32,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(message, required, tag = 2)]
    pub value: AnyValue,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 3")]
    pub value: Option<Value>,
}

#[derive(PartialEq, Eq, Hash, Oneof)]
pub enum Value {
    #[prost(string, tag = 1)]
    Text(String),
    #[prost(int64, tag = 3)]
    Number(i64),
}

impl From<&str> for AnyValue {
    fn from(text: &str) -> Self {
        Self { value: Some(Value::Text(text.into())) }
    }
}

impl From<u64> for AnyValue {
    fn from(number: u64) -> Self {
        Self { value: Some(Value::Number(number.try_into().unwrap_or(i64::MAX))) }
    }
}
