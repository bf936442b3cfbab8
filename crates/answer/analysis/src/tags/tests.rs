use stackloom_model::{Frame, Function, Interner, ThreadId};

use super::*;
use crate::{Cost, Paths, ProfileRow, Unit, Weight};

const FILE: &str = r#"<?xml version="1.0" encoding="utf-8"?>
<Tag Name="">
  <Tag Name="Runtime">
    <Entrypoint Module="python*.dll" Method="*"/>
    <Tag Name="Import"><Entrypoint Module="python*.dll" Method="import_*"/></Tag>
  </Tag>
  <Tag Name="Start" Priority="1"><Entrypoint Module="app" Method="INIT"/></Tag>
  <HintTag Name="RPC" HintOperator="Callee" OnlyShowModule="false">
    <Entrypoint Module="rpc.dll" Method="Invoke"/>
  </HintTag>
  <HintTag Name="Heap" HintOperator="Caller"><Entrypoint Method="malloc"/></HintTag>
</Tag>"#;

/// The tags of one stack of `module!method` frames, the innermost tag first.
fn tags_of(file: &[u8], stack: &str) -> anyhow::Result<Vec<String>> {
    let mut tags = StackTags::default();
    tags.add("test", file)?;
    let mut names = Interner::default();
    let frames = stack.split(' ').filter_map(|frame| frame.split_once('!'));
    let frames: Vec<_> = frames
        .map(|(module, name)| {
            let (module, name) = (names.module(module, ""), names.string(name));
            let function = names.intern(Function { module, name, ..Function::default() });
            names.intern(Frame { function, ..Frame::default() })
        })
        .collect();
    let (stack, mut paths) = (names.stack(frames), Paths::new(true));
    let tables = names.into_tables();
    let path = paths.of(&tables, stack);
    let rows = vec![ProfileRow {
        thread: ThreadId::NONE,
        path,
        cost: Cost { amount: 5, samples: 1 },
        count: 1,
    }];
    let times = tags.times(
        &Profile {
            weight: Weight::Cpu,
            unit: Unit::Nanoseconds,
            paths,
            rows,
            delegated: vec![],
            commands: Default::default(),
        },
        &tables,
    );
    assert_eq!(times.iter().map(|tag| tag.times.self_ns).sum::<u64>(), 5);
    Ok(times.into_iter().map(|tag| tag.tag).collect())
}

#[test]
fn a_stack_gets_its_innermost_tag_of_the_highest_priority() {
    for (stack, tag) in [
        ("app!main app!work", "Other"),
        ("python313.dll!run python313.dll!import_name app!work", r"Runtime\Import"),
        ("libpython3.13.so.1.0!import_name python3.13!run", "Runtime"),
        ("app!init python313.dll!import_name", "Start"),
        ("rpc.dll!Invoke server.dll!Login server.dll!Check", r"RPC\server.dll\Login"),
        ("rpc.dll!Invoke", "RPC"),
        ("app!main zlib!deflate libc!malloc libc!brk", r"Heap\zlib"),
    ] {
        assert_eq!(tags_of(FILE.as_bytes(), stack).unwrap()[0], tag, "{stack}");
    }
}

#[test]
fn other_encodings_and_line_ends_read_the_same() {
    let text = format!("\u{feff}\r\n{}", FILE.replace('\n', "\r\n"));
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        assert_eq!(tags_of(bytes, "python3.dll!import_x").unwrap(), [r"Runtime\Import", "Runtime"]);
    }
}

#[test]
fn errors_name_the_line() {
    let error = |file: &str| tags_of(file.as_bytes(), "").unwrap_err().to_string();
    assert!(error(&FILE.replace("\"1\"", "\"high\"")).starts_with("test:7: Priority"));
    assert!(error("\n<Profiles/>").starts_with("test:2: <Profiles>"));
    assert!(error(&"<Tag>".repeat(100_000)).contains("nest more than 32 deep"));
}

#[test]
fn damaged_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..3000 {
        let mut bytes = FILE.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, from) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            bytes[at] = if random.bool() { random.u8(..) } else { bytes[from] };
        }
        let _ = tags_of(&bytes, "rpc.dll!Invoke app!init libc!malloc");
    }
}
