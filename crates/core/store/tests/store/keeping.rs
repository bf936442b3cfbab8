//! The ring, the circular file and the live feed: streams that begin after their recording did.

use stackloom_model::*;
use stackloom_store::{Chunk, CircularFile, Feed, Replace, Ring};

use crate::synthetic::*;

/// Gives 100 batches to `keep`, saying which end a generation, and spells their events out.
fn churn(mut keep: impl FnMut(&Batch, bool)) -> Vec<String> {
    let (mut generator, mut tables, mut all) = (Generator::new(1, 20), Tables::initial(), vec![]);
    for number in 1..=100 {
        let batch = generator.batch(30);
        tables.extend(&batch.definitions);
        all.extend(spelled(&batch, &tables));
        keep(&batch, number % 3 == 0);
        if number % 3 == 0 {
            generator.collector.start_generation();
            tables = Tables::initial();
        }
    }
    all
}

/// Checks that `bytes` holds restated facts and then the newest events of `all`.
fn assert_is_tail(bytes: &[u8], all: &[String]) {
    let (trace, events) = read(bytes);
    let kept = events.iter().rev().zip(all.iter().rev()).take_while(|(a, b)| a == b).count();
    assert!(trace.complete && (100..all.len() / 3).contains(&kept), "{kept} events are kept");
    let restated = [
        "ProcessStart",
        "ModuleLoad",
        "Counter",
        "Waiting",
        "Switch",
        "Call",
        "Begin",
        "Allocation",
    ];
    let is_fact = |event: &String| restated.iter().any(|kind| event.contains(kind));
    assert!(events[..events.len() - kept].iter().all(is_fact));
    let later = trace.header.start - header().start;
    assert!(later > 0 && trace.header.clock.wall == header().clock.wall.map(|wall| wall + later));
}

#[test]
fn a_ring_that_wrapped_resolves_its_newest_events() {
    let mut ring = Ring::new(&header(), 30_000).unwrap();
    let all = churn(|batch, ends_generation| {
        ring.write(batch).unwrap();
        if ends_generation {
            ring.start_generation().unwrap();
        }
    });
    let mut bytes = Vec::new();
    ring.snapshot().unwrap().write_to(&mut bytes).unwrap();
    assert!(bytes.len() < 40_000);
    assert_is_tail(&bytes, &all);
}

#[test]
fn a_circular_file_stays_within_its_size() {
    let (file, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
    let place = path.to_path_buf();
    let replace: Replace = Box::new(move |_, fill| {
        let mut copy = tempfile::NamedTempFile::new()?;
        fill(copy.as_file_mut())?;
        Ok(copy.persist(&place)?)
    });
    let mut circular = CircularFile::new(file, replace, &header(), 30_000).unwrap();
    let all = churn(|batch, ends_generation| {
        circular.write(batch).unwrap();
        if ends_generation {
            circular.start_generation().unwrap();
        }
        assert!(std::fs::metadata(&path).unwrap().len() <= 30_000);
    });
    circular.end(true).unwrap();
    assert_is_tail(&std::fs::read(&path).unwrap(), &all);
}

#[test]
fn a_ring_keeps_only_the_facts_that_are_still_true() {
    let (mut out, mut batch) = (Collector::default(), Batch::default());
    for pid in [1, 2] {
        let thread = out.names.thread(pid, pid, "server", "main");
        let command = out.names.string("server --port 80");
        let [kept, unloaded] = ["/kept.so", "/unloaded.so"].map(|path| out.names.module(path, ""));
        let kinds = [
            Kind::ProcessStart { parent: 0, command },
            Kind::ModuleLoad { module: kept, start: 16, size: 1 },
            Kind::ModuleLoad { module: unloaded, start: 32, size: 1 },
            Kind::ModuleUnload { module: unloaded, start: 32 },
            if pid == 2 { Kind::ProcessEnd { status: 0, signal: 0 } } else { Kind::Generic },
        ];
        kinds.into_iter().for_each(|kind| out.push(Event { thread, kind, ..Event::default() }));
    }
    let mut ring = Ring::new(&header(), 2000).unwrap();
    out.drain(Nanos::MAX, &mut batch);
    ring.write(&batch).unwrap();
    ring.start_generation().unwrap();
    let events = (2000..20_000).map(|time| Event { time, ..Event::default() }).collect();
    ring.write(&Batch { events, ..Batch::default() }).unwrap();

    let mut bytes = Vec::new();
    ring.snapshot().unwrap().write_to(&mut bytes).unwrap();
    let (trace, events) = read(&bytes);
    assert!(events[0].contains("server --port 80") && events[1].contains("/kept.so"));
    assert!(events[2..].iter().all(|event| event.contains("Generic")));
    assert!(trace.tables.threads.iter().all(|thread| thread.pid != 2));
    assert!(trace.tables.strings.iter().all(|text| !text.contains("unloaded")));
}

#[test]
fn a_late_and_slow_reader_resolves_what_it_gets_and_counts_the_rest() {
    let (mut feed, mut stream, mut number) = (Feed::new(&header()).unwrap(), Vec::new(), 0);
    let all = churn(|batch, ends_generation| {
        number += 1;
        if number == 50 {
            stream = feed.join().unwrap();
        }
        if number < 50 {
            feed.skip(batch);
        } else {
            stream.extend(feed.send(batch).unwrap().into_iter().map(|chunk| match chunk.times() {
                (from, to) if number < 60 && chunk.is_skippable() => {
                    Feed::missed(chunk.events(), from, to)
                }
                _ => chunk,
            }));
        }
        if ends_generation {
            stream.push(feed.start_generation());
        }
    });
    stream.push(Chunk::end(true));
    let (trace, events) = read(&stream.iter().flat_map(Chunk::bytes).copied().collect::<Vec<_>>());
    assert!(events.ends_with(&all[59 * 30..]));
    assert_eq!(trace.losses[&Loss::SlowReader], 10 * 30);
}
