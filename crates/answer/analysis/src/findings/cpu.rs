//! The lines that used the CPU.

use stackloom_model::{FrameId, FunctionKind, LibraryFile, Nanos, Tables};

use super::{Finding, FindingKind, Found, Rank, Reports, is_at_least, share};
use crate::gc::is_collector;
use crate::imports::is_import;
use crate::names::Names;
use crate::own_lines::{OwnLine, is_interpreter};
use crate::profile::short_command;
use crate::text::{count, duration, grouped, sum};
use crate::{Location, OrderedMap, ProfileRow, Unit};

/// A line with this part of the CPU stands alone. Lesser ones count with their function's others.
const LINE_PERCENT: u64 = 10;
const MOST_LINES: usize = 3;
/// Fewer are a program and its launcher.
const LEAST_PROGRAMS: usize = 3;

pub(super) struct HotLine {
    pub location: Location,
    pub total: Nanos,
    /// It stands for several lines of its function.
    has_others: bool,
    /// The package or native function that took most of its time.
    inside: Option<String>,
    is_python: bool,
    /// The part of the total that pools spent for it.
    on_behalf: Nanos,
}

/// The heaviest first. In a Python program, what has no own line comes last, as one entry.
pub(super) fn hot_lines(reports: &Reports) -> Vec<HotLine> {
    let (tables, profile) = (&reports.trace.tables, reports.profile);
    let (paths, cpu) = (&profile.paths, reports.cpu_time);
    if profile.unit != Unit::Nanoseconds {
        return Vec::new();
    }
    let collecting = paths.holding(tables, is_collector);
    let costs = profile.costs_by_asker().into_iter().filter(|(path, _)| !collecting[path.index()]);
    let mut lines = paths.by_own_line(tables, costs.map(|(path, cost)| (path, cost.amount)));
    let asked = profile.delegated.iter().map(|work| (work.asker, work.cost.amount));
    let asked = paths.by_own_line(tables, asked);
    if reports.has_slow_imports() {
        lines.iter_mut().for_each(|line| line.leave_out(tables, is_import));
    }
    lines.retain(|line| line.total > 0 && !line.frame.is_none());

    let function = |line: &OwnLine| tables.function_of(line.frame);
    let has_own = lines.iter().any(|line| function(line).is_own());
    let (mine, others): (Vec<_>, Vec<_>) =
        lines.iter().partition(|line| function(line).is_own() || !has_own);
    let stands_alone = |line: &OwnLine| {
        function(line).kind == FunctionKind::Python && is_at_least(line.total, LINE_PERCENT, cpu)
    };
    let key =
        |line: &&OwnLine| (tables[line.frame].function, stands_alone(line).then_some(line.frame));
    let mut groups = grouped(mine, key, |line| line.total);
    let heavy = groups.iter().take_while(|group| is_at_least(group.0, LINE_PERCENT, cpu)).count();
    groups.truncate(heavy.clamp(1, MOST_LINES));

    let mut names = Names::new(tables, false);
    let mut hot_line = |total, lines: &[&OwnLine], inside: OrderedMap<&str, Nanos>| {
        let heaviest = inside.into_iter().max_by_key(|&(_, time)| time);
        let is_python = function(lines[0]).kind == FunctionKind::Python;
        HotLine {
            location: names.location_in(paths, lines[0].path),
            total,
            has_others: is_python && !is_at_least(lines[0].total, 80, total),
            inside: heaviest.filter(|&(_, time)| time > total / 2).map(|(name, _)| name.into()),
            is_python,
            on_behalf: sum(
                asked.iter().filter(|it| lines.iter().any(|line| line.frame == it.frame)),
                |it| it.total,
            ),
        }
    };
    let mut hot = Vec::new();
    for (total, lines) in &groups {
        let callees = lines.iter().flat_map(|line| &line.callees);
        let inside = by_library(tables, callees.map(|(&frame, &time)| (frame, time)));
        hot.push(hot_line(*total, lines, inside));
    }
    let outside = sum(&others, |line| line.total);
    if outside > 0 && is_at_least(outside, 25, cpu) {
        let inside = by_library(tables, others.iter().map(|line| (line.frame, line.total)));
        hot.push(hot_line(outside, &others, inside));
    }
    hot
}

/// Sums frames by their package, by their native library, or for a builtin by its name.
fn by_library(
    tables: &Tables,
    frames: impl Iterator<Item = (FrameId, Nanos)>,
) -> OrderedMap<&str, Nanos> {
    let mut times = OrderedMap::<_, Nanos>::default();
    for (frame, time) in frames.filter(|(frame, _)| !frame.is_none()) {
        let function = tables.function_of(frame);
        let name = match function.kind {
            FunctionKind::Python => {
                LibraryFile::of(&tables[function.file]).map(LibraryFile::package)
            }
            FunctionKind::Kernel => Some("the kernel"),
            FunctionKind::Native => {
                let module = tables[function.module];
                let package = LibraryFile::of(&tables[module.path]).map(LibraryFile::package);
                let is_interpreter = is_interpreter(&tables[module.name]);
                match (package.filter(|&name| name != "lib-dynload"), function.unnamed) {
                    (Some(package), _) => Some(package),
                    (None, true) => Some(&*tables[module.name]).filter(|_| !is_interpreter),
                    (None, false) => Some(&*tables[function.name]),
                }
            }
        };
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            let total = times.entry(name).or_default();
            *total = total.saturating_add(time);
        }
    }
    times
}

/// A line that waits while its pool computes is short of CPU, and its wait is no second cause.
pub(super) fn explain_pools(reports: &Reports, lines: &[HotLine], found: &mut Found) {
    for line in lines.iter().filter(|line| line.on_behalf > 0) {
        let is_here = |location: &Location| location.line() == line.location.line();
        let waits = reports.chosen_waits().filter(|wait| is_here(&wait.location));
        let awaits = reports.awaited_work().filter(|place| is_here(&place.location));
        let waited = sum(waits, |wait| wait.blocked_ns);
        let awaited = sum(awaits, |place| place.total_ns);
        if is_at_least(line.on_behalf, 25, waited.saturating_add(awaited)) {
            found.explain(&line.location);
        }
    }
}

pub(super) fn cpu(reports: &Reports, lines: &[HotLine], found: &mut Found) {
    let has_own = lines.iter().any(|line| line.location.is_own);
    if !has_own && programs(reports, found) {
        return;
    }
    // Beside seconds of waiting, a few milliseconds of CPU are no news.
    let busy = reports.busy_time;
    let matters = |(rank, line): &(usize, &HotLine)| *rank == 0 || is_at_least(line.total, 5, busy);
    for (_, line) in lines.iter().enumerate().filter(matters) {
        let (location, total_ns) = (&line.location, line.total);
        let is_outside = has_own && !location.is_own;
        let subject = match (is_outside, line.has_others) {
            (true, _) => "Code that none of your lines called".into(),
            (false, true) => format!("{} and the lines around it", location.line()),
            (false, false) => location.line().into(),
        };
        let part = share(total_ns, reports.cpu_time);
        let mut text = format!("{subject} used {part} of the CPU ({})", duration(total_ns));
        if let Some(inside) = &line.inside {
            text += &format!(", mostly in {inside}");
        }
        text.push('.');
        if is_at_least(line.on_behalf, LINE_PERCENT, total_ns) {
            let time = duration(line.on_behalf);
            text += &format!(" Other threads did {time} of that on its behalf (inferred).");
        } else if let Some(wait) =
            reports.brief_waits_at(location).filter(|_| !found.explains(location))
            && !is_outside
            && is_at_least(wait.blocked_ns, LINE_PERCENT, total_ns)
        {
            let at_least = if reports.waits.sampled { "at least " } else { "" };
            text += &format!(
                " It also {} {at_least}{} times, for {} in all.",
                super::waits::waited_for(wait.reason),
                count(wait.count),
                duration(wait.blocked_ns),
            );
        }
        let command = match (is_outside, line.is_python && has_own) {
            (true, _) => "report --by thread",
            (false, true) => "report --by own-line",
            (false, false) => "report --by tree",
        };
        let (stack, command) = (location.stack.clone(), command.into());
        let rank = if is_outside { Rank::Background } else { Rank::ByTime };
        found.add(rank, Finding { kind: FindingKind::Cpu, text, total_ns, stack, command });
    }
}

/// Where many programs run, as in a build, the command says more than a function inside it.
/// Returns whether that is so.
fn programs(reports: &Reports, found: &mut Found) -> bool {
    let (tables, profile, cpu) = (&reports.trace.tables, reports.profile, reports.cpu_time);
    let names = grouped(&profile.rows, |row| tables[row.thread].process, |_| 0);
    if names.len() < LEAST_PROGRAMS || profile.unit != Unit::Nanoseconds {
        return false;
    }
    let command = |row: &ProfileRow| profile.commands.of(tables, row.thread);
    let commands = grouped(&profile.rows, |row| command(row), |row| row.cost.amount);
    let mut names = Names::new(tables, false);
    for (rank, (total_ns, rows)) in commands.into_iter().take(MOST_LINES).enumerate() {
        if rank > 0 && !is_at_least(total_ns, LINE_PERCENT, cpu) {
            break;
        }
        let (program, part) = (short_command(command(rows[0])), share(total_ns, cpu));
        let mut text = format!("{program} used {part} of the CPU ({})", duration(total_ns));
        let times = rows.iter().map(|row| (row.path, row.cost.amount));
        let hottest = &profile.paths.by_own_line(tables, times)[0];
        let location = names.location_in(&profile.paths, hottest.path);
        if is_at_least(hottest.total, 50, total_ns) && !location.place.is_empty() {
            text += &format!(", mostly in {}", location.line());
        }
        text.push('.');
        let (stack, command) = (location.stack, "report --by process".into());
        found.add(Rank::ByTime, Finding { kind: FindingKind::Cpu, text, total_ns, stack, command });
    }
    true
}
