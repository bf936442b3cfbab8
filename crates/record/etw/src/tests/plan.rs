//! Expected numbers are written out as Microsoft's documentation gives them.

use std::collections::BTreeSet;

use stackloom_wprp::{self as wprp, Collector, FileLimit, Plan, ProfileFile, Provider};
use uuid::{Uuid, uuid};

use super::{compile, corpus, default_profile, options};
use crate::{Filter, Options, Properties, SessionPlan, kernel};

const PYTHON: Uuid = uuid!("99a10640-320d-4b37-9e26-c311d86da7ab");
const THREAD: Uuid = uuid!("3d6fa8d1-fe05-11d0-9dda-00c04fd7ba7c");

fn of_providers(providers: Vec<Provider>) -> Plan {
    Plan { collectors: vec![Collector { providers, ..Collector::default() }] }
}

fn provider(level: u8, keywords: u64) -> Provider {
    Provider { name: "P".into(), guid: Some(PYTHON), level, keywords, ..Provider::default() }
}

fn scope(keywords: u64, level: u8) -> Filter {
    let data = [&keywords.to_le_bytes()[..], &[0; 8], &[level, 1, 0, 0, 0, 0, 0, 0]].concat();
    Filter { kind: 0x8000_4000, data }
}

#[test]
fn the_default_profile() {
    let plan = compile(&default_profile());
    let groups = kernel::groups(plan.keywords.iter().map(|keyword| keyword.1));
    assert_eq!(groups, [0x0100_0817, 0, 0, 0, 0, 0, 0, 0]);
    let perf_info = uuid!("ce1dbfb4-137e-4da6-87b0-3f59aa102cbc");
    assert_eq!(plan.stacks, [(perf_info, 46), (THREAD, 50), (THREAD, 36)]);
    assert_eq!(plan.sample_interval, Some(10_000));
    let Properties { buffer_kb, minimum_buffers, maximum_buffers, log_file_mode, clock, .. } =
        plan.properties;
    assert_eq!((buffer_kb, minimum_buffers, maximum_buffers), (64, 256, 512 * 16));
    assert_eq!((log_file_mode, clock), (0x0200_0100, 1));
    let [python] = &plan.providers[..] else { panic!("{:?}", plan.providers) };
    assert_eq!((python.guid, python.level, python.keywords), (PYTHON, 5, u64::MAX));
    assert_eq!((python.properties, &python.filters[..]), (4, &[scope(0x200, 255)][..]));
    assert_eq!(plan.left_out, []);

    let options = Options { served_elsewhere: vec![PYTHON], ..options() };
    assert_eq!(SessionPlan::compile(&default_profile(), &options, &|_| None).providers, []);
}

#[test]
fn buffers_and_files() {
    let real_time = compile(&Plan::default()).properties;
    assert_eq!((real_time.minimum_buffers, real_time.maximum_buffers), (256, 1024));

    let mut profile = default_profile();
    for (limit, mode, megabytes) in [
        (None, 0x0200_0001, 0),
        (Some(FileLimit { bytes: 5 << 20, circular: true }), 0x0200_0002, 5),
    ] {
        profile.collectors[0].file_limit = limit;
        let mut plan = compile(&profile);
        plan.write_to("a.etl".as_ref(), &profile, &options());
        let file = plan.properties;
        assert_eq!((file.log_file_mode, file.maximum_file_mb), (mode, megabytes));
        assert_eq!((file.buffer_kb, file.minimum_buffers, file.maximum_buffers), (1024, 16, 512));
    }
}

#[test]
fn filters_have_their_documented_layouts() {
    let plan = compile(&of_providers(vec![Provider {
        process_filter: "a;b".into(),
        event_ids: Some(wprp::Filter { filter_in: true, listed: vec![7, 0x102] }),
        stack_names: Some(wprp::Filter { filter_in: false, listed: vec!["X".into(), "Yz".into()] }),
        stack_ids: Some(wprp::Filter { filter_in: true, listed: (0..65).collect() }),
        ..provider(4, 1)
    }]));
    let names = [&[0xff; 8][..], &[0; 8], &[255, 0, 2, 0], b"X\0Yz\0"].concat();
    let expected = [
        Filter { kind: 0x8000_0008, data: b"a\0;\0b\0\0\0".into() },
        Filter { kind: 0x8000_0200, data: vec![1, 0, 2, 0, 7, 0, 2, 1] },
        Filter { kind: 0x8000_2000, data: names },
    ];
    assert_eq!(plan.providers[0].filters, expected);
    assert!(plan.left_out[0].reason.contains("too long"));
}

#[test]
fn two_uses_of_a_provider_become_one_with_the_stacks_of_each() {
    let filtered = Some(wprp::Filter { filter_in: true, listed: vec![1] });
    let plain = Provider { event_ids: filtered, ..provider(5, 0x10) };
    let plan = compile(&of_providers(vec![plain, Provider { stack: true, ..provider(4, 0x3) }]));
    let [merged] = &plan.providers[..] else { panic!("{:?}", plan.providers) };
    assert_eq!((merged.level, merged.keywords, merged.properties), (5, 0x13, 4));
    assert_eq!(merged.filters, [scope(0x3, 4)]);
}

#[test]
fn a_plain_name_is_looked_up() {
    let named = |name: &str| Provider { name: name.into(), strict: true, ..Provider::default() };
    let profile = of_providers(vec![named("Known"), named("Unknown")]);
    let plan = SessionPlan::compile(&profile, &options(), &|n| (n == "Known").then_some(THREAD));
    assert_eq!(plan.providers[0].guid, THREAD);
    assert_eq!((plan.left_out[0].name.as_str(), plan.left_out[0].strict), ("Unknown", true));
}

#[test]
fn masks_go_to_their_groups() {
    let masks = ["HardFaults", "MemoryInfo", "CpuConfig", "Handle", "0x20000200"];
    let groups = kernel::groups(masks.into_iter().filter_map(kernel::keyword_mask));
    assert_eq!(groups, [0x2000, 0x8_0200, 0x1_0000, 0, 0x40, 0, 0, 0]);
    assert_eq!(kernel::stack_event("0x524"), Some((THREAD, 36)));
    assert_eq!(kernel::stack_event("0x1c2a"), None);
}

#[test]
fn all_that_a_built_in_profile_asks_for_is_planned() {
    assert_planned_or_left_out("built in", ProfileFile::built_in().unwrap());
}

#[test]
#[ignore = "needs the corpus"]
fn all_that_a_profile_of_the_corpus_asks_for_is_planned_or_named_as_left_out() {
    for path in corpus("wprp", "wprp") {
        let name = path.to_string_lossy();
        if !name.contains("rejected") {
            assert_planned_or_left_out(&name, ProfileFile::load(&path).unwrap());
        }
    }
}

fn assert_planned_or_left_out(file_name: &str, file: ProfileFile) {
    let mut unknown_keywords = BTreeSet::new();
    for profile in file.profiles {
        let plan = compile(&profile.plan);
        let place = (file_name, &profile.id);
        let is_left_out =
            |kind, name: &str| plan.left_out.iter().any(|out| out.kind == kind && out.name == name);
        for keyword in profile.plan.system_keywords() {
            assert_ne!(plan.names().any(|name| name == keyword), is_left_out("keyword", keyword));
            unknown_keywords.extend(is_left_out("keyword", keyword).then(|| keyword.to_string()));
        }
        let stacks = profile.plan.stacks().into_iter().filter(|stack| !is_left_out("stack", stack));
        assert_eq!(plan.stacks.len(), stacks.count(), "{place:?}");
        for wanted in profile.plan.providers() {
            let mut same = plan.providers.iter().filter(|own| Some(own.guid) == wanted.guid);
            let Some(enable) = same.next() else {
                assert!(
                    wanted.guid.is_none() && is_left_out("provider", &wanted.name),
                    "{place:?}"
                );
                continue;
            };
            assert!(same.next().is_none(), "{place:?}");
            if !wanted.capture_state_only {
                assert!(enable.level >= wanted.level && !enable.state_only, "{place:?}");
                assert_eq!(enable.keywords & wanted.keywords, wanted.keywords, "{place:?}");
                assert!(!wanted.stack || enable.properties & 4 != 0, "{place:?}");
            }
        }
        let Properties { minimum_buffers, maximum_buffers, .. } = plan.properties;
        assert!((1..=maximum_buffers).contains(&minimum_buffers), "{place:?}");
    }
    unknown_keywords.retain(|keyword| !["IdealProcessor", "PmcProfile"].contains(&&keyword[..]));
    assert_eq!(unknown_keywords, BTreeSet::new());
}
