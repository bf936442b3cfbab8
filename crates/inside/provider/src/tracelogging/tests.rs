use stackloom_etl::{Catalog, Clock, Decoder, Descriptor, Record};
use stackloom_model::{Batch, Collector, Kind, Needs, Tables, Value};

use super::*;
use crate::PYTHON_GUID;

#[test]
fn the_etl_decoder_reads_every_event_back() {
    let (mut out, clock) = (Collector::default(), Clock::new(0, 0, 1000));
    let mut decoder = Decoder::new(Catalog::default(), Needs::FIELDS, Default::default());
    let mut headers = Vec::new();
    let mut writer = Writer::new(|event: &Event| {
        for sized in [TRAITS, &event.metadata] {
            assert_eq!(sized[..2], (sized.len() as u16).to_le_bytes());
        }
        headers.push((event.level, event.keyword, event.opcode));
        let descriptor =
            Descriptor { provider: PYTHON_GUID, id: Some(0), opcode: event.opcode, version: 0 };
        let mut record = Record::bare(&clock, headers.len() as u64, descriptor, &event.data);
        (record.pid, record.tid) = (Some(8), Some(12));
        (record.items.schema, record.items.provider_traits) = (&event.metadata, TRAITS);
        assert!(decoder.catalog.learn(&record));
        decoder.push(&record, &mut out);
    });
    let (outer, inner) =
        (Function::new("größe", "a\0.py", 3, true), Function::new("len", "", 0, false));
    writer.thread(12, true);
    writer.mark("🧵", Phase::Begin);
    writer.call(&outer);
    writer.call(&inner);
    writer.leave();
    writer.call(&inner);
    writer.stack_sample("here");
    writer.mark("🧵", Phase::End);

    while decoder.flush_one(&mut out) {}
    let (mut batch, mut tables) = (Batch::default(), Tables::initial());
    out.drain(u64::MAX, &mut batch);
    tables.extend(&batch.definitions);
    let lines = batch.events.iter().map(|event| {
        let fields = batch.fields(event, &tables).map(|(name, value)| match value {
            Value::Text(text) => format!(" {name}={text}"),
            Value::Hex(number) | Value::Unsigned(number) => format!(" {name}={number}"),
            Value::Signed(number) => format!(" {name}={number}"),
            other => panic!("{other:?}"),
        });
        let meaning = match event.kind {
            Kind::Call { frame } => format!(" calls {}", tables[tables.function_of(frame).name]),
            Kind::Mark { phase, range, .. } => format!(" {phase:?} {range}"),
            _ => String::new(),
        };
        assert_eq!(tables[event.event_type].provider, "Python");
        format!("{}{}{meaning}", tables[event.event_type].name, fields.collect::<String>())
    });
    let (a, b, no_code) = (outer.key, inner.key, "BeginAddress=0 EndAddress=0");
    let expected = format!(
        "PythonThread ThreadID=12
        PythonMark Mark=🧵 Begin 1
        PythonFunction FunctionID={a} {no_code} LineNumber=3 SourceFile=a�.py Name=größe IsPythonCode=1
        PythonFunctionPush FunctionID={a} Caller=0 CallerLine=0 calls größe
        PythonFunction FunctionID={b} {no_code} LineNumber=0 SourceFile= Name=len IsPythonCode=0
        PythonFunctionPush FunctionID={b} Caller={a} CallerLine=0 calls len
        PythonFunctionPop FunctionID={b}
        PythonFunctionPush FunctionID={b} Caller={a} CallerLine=0 calls len
        PythonStackSample Mark=here Instant 0
        PythonMark Mark=🧵 End 1"
    );
    assert_eq!(lines.collect::<Vec<_>>(), expected.lines().map(str::trim).collect::<Vec<_>>());
    assert_eq!(headers[..4], [(4, 0x100, 1), (5, 0x800, 1), (5, 0x400, 0), (5, 0x1000, 0)]);
    assert_eq!(headers[6..], [(5, 0x2000, 0), (5, 0x1000, 0), (5, 0x200, 0), (5, 0x800, 2)]);
    assert_eq!(batch.losses, []);
}
