use std::io::{Result, Write};

use stackloom_model::{CaptureKind, Format, Loss};

use super::{Table, count, duration};
use crate::OrderedMap;
use crate::info::{Info, ProcessInfo, TriggerInfo};

pub fn write_info(out: &mut dyn Write, info: &Info) -> Result<()> {
    let mut facts = Table::new(&["", ""]);
    let mut fact = |name: &str, value: &str| {
        if !value.is_empty() {
            facts.row([name, value]);
        }
    };
    let format = match info.format {
        Format::Loom => "loom",
        Format::PerfData => "perf.data",
        Format::Etl => "etl",
        Format::FrameLog => "frame log",
    };
    let capture = info.capture.map_or("", |capture| match capture {
        CaptureKind::Kernel => "kernel",
        CaptureKind::Portable => "portable",
        CaptureKind::Etw => "etw",
    });
    fact("format", format);
    fact("capture", capture);
    fact("command", &info.command);
    fact("saved for", &info.trigger.as_ref().map(trigger).unwrap_or_default());
    fact("host", &info.host);
    fact("started", &info.start_time_ns.map(utc).unwrap_or_default());
    fact("duration", &duration(info.duration_ns));
    fact("complete", if info.complete { "yes" } else { "no" });
    fact("events", &count(info.events));
    fact("samples", &count(info.samples));
    fact("sampling period", &info.sample_period_ns.map(duration).unwrap_or_default());
    if let (Some(sampled), Some(charged)) = (info.sampled_cpu_ns, info.charged_cpu_ns) {
        let (sampled, charged) = (duration(sampled), duration(charged));
        fact("CPU time", &format!("{sampled} in the samples, {charged} by the kernel's account"));
    }
    fact("lost events", &count(info.lost_events));
    fact("cut stacks", &info.losses.get(&Loss::CutStack).copied().map(count).unwrap_or_default());
    for (name, value) in &info.facts {
        fact(name, value);
    }
    writeln!(out, "Trace")?;
    facts.write(out)?;

    writeln!(out, "\nProcesses")?;
    let mut processes = Table::new(&[">pid", "name", "command"]);
    for process in &info.processes {
        processes.row([&process.pid.to_string(), &process.name, &process.command]);
    }
    processes.write(out)?;
    write_cgroups(out, &info.processes)?;

    writeln!(out, "\nEvents")?;
    let numbered = info.event_types.iter().any(|of| of.id.is_some() || of.opcode.is_some());
    let [id, opcode] = if numbered { [">id", ">opcode"] } else { [""; 2] };
    let mut types = Table::new(&[">count", "provider", "name", id, opcode]);
    for event_type in &info.event_types {
        let numbers = [event_type.id, event_type.opcode.map(u32::from)];
        let [id, opcode] = numbers.map(|number| number.map(|n| n.to_string()).unwrap_or_default());
        types.row([&count(event_type.count), &event_type.provider, &event_type.name, &id, &opcode]);
    }
    types.write(out)
}

fn write_cgroups(out: &mut dyn Write, processes: &[ProcessInfo]) -> Result<()> {
    const SHORT_ID_DIGITS: usize = 12;
    let mut groups = OrderedMap::<&str, Vec<&ProcessInfo>>::default();
    for process in processes.iter().filter(|process| !process.cgroup.is_empty()) {
        groups.entry(&process.cgroup).or_default().push(process);
    }
    if groups.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nCgroups")?;
    let mut table = Table::new(&[">processes", "container", "unit", "cgroup"]);
    for (cgroup, members) in groups {
        let container: String = members[0].container_id.chars().take(SHORT_ID_DIGITS).collect();
        table.row([&count(members.len() as u64), &container, &members[0].systemd_unit, cgroup]);
    }
    table.write(out)
}

fn trigger(trigger: &TriggerInfo) -> String {
    let TriggerInfo { rule, pid, tid, .. } = trigger;
    let seconds = trigger.time_ns as f64 / 1e9;
    match (trigger.duration_ns, pid) {
        (0, 0) => format!("{rule}: at {seconds:.3} s"),
        (0, _) => format!("{rule}: process {pid}, at {seconds:.3} s"),
        (length, _) => {
            format!("{rule}: {} in thread {tid}, until {seconds:.3} s", duration(length))
        }
    }
}

fn utc(nanos_since_epoch: u64) -> String {
    let seconds = nanos_since_epoch / 1_000_000_000;
    let (mut days, mut year, mut month) = (seconds / 86_400, 1970u64, 1);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            break;
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC", days + 1)
}

#[test]
fn dates_agree_with_the_date_command() {
    assert_eq!(utc(0), "1970-01-01 00:00:00 UTC");
    assert_eq!(utc(1_709_251_199_999_999_999), "2024-02-29 23:59:59 UTC");
}
