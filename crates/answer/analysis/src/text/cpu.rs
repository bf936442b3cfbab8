//! Tables of functions.

use std::io::{Result, Write};

use stackloom_model::{FunctionKind, base_name};

use super::{
    Detail, Table, amount, bar, count, counted, cut_at, duration, percent, sum, write_line,
};
use crate::calls::Calls;
use crate::cpu::{Cpu, FunctionTime, LineTime, TreeNode};
use crate::profile::short_command;
use crate::{Times, Unit, Weight};

/// C++ and Rust names can fill a screen.
const LONGEST_NAME: usize = 64;
/// A call tree shows the calls that have at least this part of the whole.
const TREE_SHARE: u64 = 100;
const DEEPEST_INDENT: usize = 40;
/// The summary shows the lines of the program's own code that have this part of the whole.
const OWN_LINE_SHARE: u64 = 25;
/// A line that has this part of the whole is shown with its text.
const QUOTED_SHARE: u64 = 100;
const LONGEST_SOURCE: usize = 60;

#[derive(Clone, Copy)]
struct Scale {
    whole: u64,
    unit: Unit,
}

impl Scale {
    fn amount(self, value: u64) -> String {
        amount(value, self.unit)
    }

    fn table(names: &[&str]) -> Table {
        Table::new(&[&[">self", ">", "", ">total"], names].concat())
    }

    fn row(self, table: &mut Table, times: &Times, names: impl IntoIterator<Item = String>) {
        let total = percent(times.total(), self.whole);
        table.row(self.figures(times.own()).into_iter().chain([total]).chain(names));
    }

    fn figures(self, value: u64) -> [String; 3] {
        [percent(value, self.whole), self.amount(value), bar(value, self.whole)]
    }
}

pub(super) fn short_name(name: &str, kind: FunctionKind) -> String {
    let short = cut_at(name, LONGEST_NAME);
    if kind == FunctionKind::Kernel { short + "_[k]" } else { short }
}

fn source(module: &str, kind: FunctionKind, line: u32) -> String {
    if let Some((extension, _platform)) = module.split_once(".cpython-") {
        return format!("{extension}.so");
    }
    if kind == FunctionKind::Python && line != 0 {
        format!("{module}:{line}")
    } else {
        module.into()
    }
}

fn name_and_source(function: &FunctionTime) -> [String; 2] {
    let kind = function.kind;
    [short_name(&function.name, kind), source(&function.module, kind, function.first_line)]
}

/// As static functions in two files of one program can.
fn has_namesake(function: &FunctionTime, all: &[FunctionTime]) -> bool {
    let is_namesake = |other: &FunctionTime| {
        other.name == function.name
            && other.module == function.module
            && other.file != function.file
    };
    function.kind == FunctionKind::Native
        && !function.file.is_empty()
        && all.iter().any(is_namesake)
}

pub fn write_cpu(out: &mut dyn Write, cpu: &Cpu, detail: Detail) -> Result<()> {
    let scale = Scale { whole: cpu.total(), unit: cpu.unit };
    let (total, samples) = (scale.amount(scale.whole), counted(cpu.samples, "sample"));
    match &cpu.weight {
        Weight::Event(name) => write_line(out, &format!("{name}: {total} in {samples}"))?,
        Weight::Live => writeln!(out, "On the heap at the end: {total}, from {samples}")?,
        Weight::Peak => writeln!(out, "On the heap at its peak: {total}, from {samples}")?,
        Weight::Allocated => writeln!(out, "Allocated, freed or not: {total}, from {samples}")?,
        Weight::Touched => writeln!(
            out,
            "Touched first: {total}, from {samples}. Freed pages are reused without a fault, so \
             this does not say who holds memory."
        )?,
        Weight::Copied => writeln!(out, "Copied on write: {total}, from {samples}")?,
        Weight::OffCpu if scale.whole == 0 => return writeln!(out, "No waits."),
        _ if scale.whole == 0 => return writeln!(out, "No CPU samples."),
        _ if cpu.unit == Unit::Samples => writeln!(out, "CPU: {samples}")?,
        Weight::Cpu => writeln!(out, "CPU: {total} in {samples}")?,
        Weight::OffCpu => writeln!(out, "Off the CPU: {total}, over all threads")?,
        Weight::Wall => writeln!(out, "Wall time: {total}, over all threads")?,
    }
    let own_lines = cpu.own_lines.as_ref();
    let (mut table, rows);
    if let Some(tags) = &cpu.tags {
        (table, rows) = (Scale::table(&["tag"]), tags.len());
        for tag in tags.iter().take(detail.rows) {
            scale.row(&mut table, &tag.times, [tag.tag.clone()]);
        }
    } else if let Some(tree) = &cpu.tree {
        return write_tree(out, tree, scale, detail);
    } else if let Some(lines) = cpu.lines.as_ref().or(own_lines.filter(|_| !detail.brief)) {
        (table, rows) =
            (line_table(&Vec::from_iter(lines.iter().take(detail.rows)), scale), lines.len());
    } else if let Some(modules) = &cpu.modules {
        (table, rows) = (Scale::table(&["module"]), modules.len());
        for module in modules.iter().take(detail.rows) {
            scale.row(&mut table, &module.times, [module.module.clone()]);
        }
    } else if let Some(processes) = &cpu.processes {
        (table, rows) = (Table::new(&[">total", ">", "", ">pid", "command"]), processes.len());
        for row in processes.iter().take(detail.rows) {
            let figures = scale.figures(row.total_amount.unwrap_or(row.total_ns));
            let command =
                if detail.stacks { row.command.clone() } else { short_command(&row.command) };
            table.row(figures.into_iter().chain([row.pid.to_string(), command]));
        }
    } else if let Some(threads) = &cpu.threads {
        table = Table::new(&[">total", ">", "", ">pid", ">tid", "process", "thread"]);
        rows = threads.len();
        for row in threads.iter().take(detail.rows) {
            let (value, name) = (row.total_amount.unwrap_or(row.total_ns), &row.thread);
            let figures = scale.figures(value);
            let names = [name.process.to_string(), name.thread.to_string()];
            table.row(
                figures
                    .into_iter()
                    .chain([name.pid, name.tid].map(|id| id.to_string()))
                    .chain(names),
            );
        }
    } else {
        let working: Vec<_> = cpu
            .functions
            .iter()
            .filter(|function| !detail.brief || function.times.own() > 0)
            .collect();
        let mut shown = cpu.functions.iter().take(detail.rows);
        let under =
            if shown.any(|function| function.under.is_some()) { "mostly under" } else { "" };
        (table, rows) = (Scale::table(&["function", "module", under]), working.len());
        for function in working.into_iter().take(detail.rows) {
            let under = function.under.as_deref().unwrap_or_default().to_string();
            let [name, mut source] = name_and_source(function);
            if has_namesake(function, &cpu.functions) {
                source += &format!(" ({})", base_name(&function.file));
            }
            scale.row(&mut table, &function.times, [name, source, under]);
        }
    }
    table.write(out)?;
    detail.write_rest(out, rows)?;
    if let Some(lines) = own_lines.filter(|_| detail.brief) {
        write_own_lines(out, lines, scale, detail)?;
    }
    Ok(())
}

fn line_table(lines: &[&LineTime], scale: Scale) -> Table {
    const LINE_COLUMN: usize = 4;
    let mut table = Scale::table(&["line", "function", ""]);
    for LineTime { line, source, on_behalf_ns, function } in lines {
        let file = match function.kind {
            FunctionKind::Python => &function.module,
            _ => function.file.rsplit(['/', '\\']).next().unwrap_or_default(),
        };
        let at = if *line == 0 { file.into() } else { format!("{file}:{line}") };
        let on_behalf = match *on_behalf_ns {
            time if time > function.times.own() / 20 => format!("{} on its behalf", duration(time)),
            _ => String::new(),
        };
        let names = [at, short_name(&function.name, function.kind), on_behalf];
        scale.row(&mut table, &function.times, names);
        if let Some(source) =
            source.as_ref().filter(|_| function.times.own() > scale.whole / QUOTED_SHARE)
        {
            table.subtitle(LINE_COLUMN, &cut_at(source, LONGEST_SOURCE));
        }
    }
    table
}

/// The hottest functions are mostly a library's, and do not say which call to change.
fn write_own_lines(
    out: &mut dyn Write,
    lines: &[LineTime],
    scale: Scale,
    detail: Detail,
) -> Result<()> {
    let matters = |line: &&LineTime| line.function.times.own() > scale.whole / OWN_LINE_SHARE;
    let mut shown: Vec<_> = lines.iter().filter(matters).collect();
    if !shown.iter().any(|line| line.function.is_own) {
        return Ok(());
    }
    shown.truncate(detail.rows.div_ceil(2));
    writeln!(out, "\nIn your own code, with the libraries that it called:")?;
    line_table(&shown, scale).write(out)?;
    let working = lines.iter().filter(|line| line.function.times.own() > 0).count();
    if working > shown.len() {
        writeln!(
            out,
            "  … and {} more; --by own-line shows them",
            count((working - shown.len()) as u64)
        )?;
    }
    Ok(())
}

/// So that deep stacks stay on the screen, an only callee is indented little or not at all, and a
/// run of equal calls is one row. In a long tree, so is a run of calls that only pass the time on.
fn write_tree(out: &mut dyn Write, tree: &[TreeNode], scale: Scale, detail: Detail) -> Result<()> {
    let least = scale.whole / TREE_SHARE.max(detail.rows.saturating_mul(4) as u64);
    let shown: Vec<_> = tree.iter().filter(|node| node.function.times.total() > least).collect();
    // By row: whether a sibling follows it, and whether one came before.
    let mut siblings = vec![(false, false); shown.len()];
    let mut callers = Vec::<usize>::new();
    for (row, node) in shown.iter().enumerate() {
        if let Some(&before) = callers.get(node.depth) {
            (siblings[before].0, siblings[row].1) = (true, true);
        }
        callers.truncate(node.depth);
        callers.push(row);
    }

    let is_long = !detail.stacks && shown.len() > detail.rows.saturating_mul(2);
    let is_only_callee =
        |row: usize| row > 0 && shown.get(row).is_some_and(|_| siblings[row] == (false, false));
    let passes_on = |row: usize| {
        if !(is_only_callee(row) && is_only_callee(row + 1)) {
            return false;
        }
        let (function, caller) = (&shown[row].function, &shown[row - 1].function);
        // The call by which the program enters a library says what that was asked to do.
        function.times.own() <= least
            && !function.is_own
            && (function.file.starts_with("<frozen ") || !caller.is_own)
    };

    let mut table = Table::new(&[">total", ">", ">self", "function"]);
    let mut indents = vec![String::new()];
    let mut row = 0;
    while let Some(node) = shown.get(row) {
        let (branch, below) = match siblings[row] {
            (false, false)
                if node.depth == 0 || indents[node.depth].chars().count() > DEEPEST_INDENT =>
            {
                ("", "")
            }
            (false, false) => (" ", " "),
            (true, _) => ("├ ", "│ "),
            (false, true) => ("└ ", "  "),
        };
        let repeats = (row + 1..shown.len()).take_while(|&next| {
            let (inner, outer) = (&shown[next].function, &node.function);
            shown[next].depth == shown[next - 1].depth + 1
                && !siblings[next].0
                && (&inner.name, &inner.module) == (&outer.name, &outer.module)
        });
        let passing = (row..).take_while(|&next| is_long && passes_on(next)).count();
        let passing = if passing > 2 { passing } else { 0 };
        let equal = 1 + repeats.count();
        let run = &shown[row..row + passing.max(equal)];
        indents.truncate(node.depth + 1);
        let indent = indents[node.depth].clone();
        indents.resize(node.depth + run.len() + 1, indent.clone() + below);

        let [name, source] = name_and_source(&node.function);
        let times = if run.len() > 1 { format!(" ×{}", run.len()) } else { String::new() };
        let own = sum(run, |node| node.function.times.own());
        let total = node.function.times.total();
        let own = if own == 0 { String::new() } else { percent(own, scale.whole) };
        let function = if passing > equal {
            let [last, source] = name_and_source(&run[passing - 1].function);
            format!("{indent}{branch}… {} calls › {last}  {source}", passing - 1)
        } else {
            format!("{indent}{branch}{name}{times}  {source}")
        };
        table.row([percent(total, scale.whole), scale.amount(total), own, function]);
        row += run.len();
    }
    table.write(out)?;
    if tree.len() > shown.len() {
        let smaller = counted((tree.len() - shown.len()) as u64, "smaller call");
        writeln!(out, "  … and {smaller}; a greater --limit shows more")?;
    }
    Ok(())
}

pub fn write_calls(out: &mut dyn Write, calls: &Calls, detail: Detail) -> Result<()> {
    let functions = &calls.functions;
    if functions.is_empty() {
        return writeln!(
            out,
            "No traced calls. Only --instrument records them, and only those that its filters match."
        );
    }
    let (all, whole) = (sum(functions, |row| row.calls), sum(functions, |row| row.self_ns));
    let of = counted(functions.len() as u64, "function");
    writeln!(out, "Calls: {} of {of}, in {} of wall time", count(all), duration(whole))?;
    let mut table = Table::new(&[">self", ">", ">total", ">calls", ">each", "function", "module"]);
    for row in functions.iter().take(detail.rows) {
        table.row([
            percent(row.self_ns, whole),
            duration(row.self_ns),
            duration(row.total_ns),
            count(row.calls),
            row.total_ns.checked_div(row.calls).map(duration).unwrap_or_default(),
            short_name(&row.name, row.kind),
            source(&row.module, row.kind, row.first_line),
        ]);
    }
    table.write(out)?;
    detail.write_rest(out, functions.len())
}
