//! Lays a view out on the screen.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Sparkline, StatefulWidget, Table, TableState, Widget};
use stackloom_analysis::cpu::FunctionTime;
use stackloom_analysis::text::{amount, duration, percent};
use stackloom_model::{FunctionKind, Nanos, printable};

use super::view::{Sort, View};

const KEYS: &str =
    "q quit  s sort  / filter  enter callers  t thread  w window  r reset  space pause";

pub fn draw(view: &mut View, area: Rect, buffer: &mut Buffer) {
    // A panel has a blank line and a heading.
    let panel =
        |rows: usize, most: u16| if rows == 0 { 0 } else { rows.min(most.into()) as u16 + 2 };
    let finding_lines = finding_lines(&view.findings, area.width, (area.height / 4).into());
    let [heading, findings, frames, threads, functions, callers, footer] =
        area.layout(&Layout::vertical([
            Length(2),
            Length(finding_lines.len() as u16),
            Length(view.frames.len().min(3) as u16),
            Length(panel(view.threads.len(), area.height / 6)),
            Fill(1),
            Length(panel(view.callers.len(), area.height / 4)),
            Length(1),
        ]));
    for (text, row) in view.heading.iter().zip(heading.rows()) {
        left(text).bold().render(row, buffer);
    }
    for (text, row) in finding_lines.iter().zip(findings.rows()) {
        left(text).render(row, buffer);
    }
    for ((process, times), row) in view.frames.iter().zip(frames.rows()) {
        draw_frames(process, times, row, buffer);
    }
    draw_threads(view, spaced(threads), buffer);
    draw_functions(view, spaced(functions), buffer);
    draw_callers(view, spaced(callers), buffer);
    match (view.is_typing, view.filter.as_str()) {
        (true, filter) => left(&format!("filter: {filter}_")),
        (false, "") => left(KEYS).dim(),
        (false, filter) => left(&format!("filter: {filter} (esc clears)  {KEYS}")),
    }
    .render(footer, buffer);
}

/// As many whole findings as fit, wrapped at their words, and at least the first.
fn finding_lines(findings: &[String], width: u16, most: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, finding) in findings.iter().enumerate() {
        let mut wrapped = Vec::new();
        let mut line = format!("{}.", index + 1);
        for word in printable(finding).split(' ') {
            if line.chars().count() + 1 + word.chars().count() > width.into() {
                wrapped.push(std::mem::replace(&mut line, "  ".into()));
            }
            line = format!("{line} {word}");
        }
        wrapped.push(line);
        if index > 0 && lines.len() + wrapped.len() >= most {
            lines.push(format!(
                "   … and {} more; `stackloom report` shows them",
                findings.len() - index
            ));
            break;
        }
        lines.extend(wrapped);
    }
    lines
}

fn spaced(area: Rect) -> Rect {
    area.layout::<2>(&Layout::vertical([Length(1), Fill(1)]))[1]
}

fn left(text: &str) -> Line<'static> {
    printable(text).into_owned().into()
}

fn right(text: impl Into<String>) -> Line<'static> {
    Line::from(text.into()).right_aligned()
}

/// For the heading of a table that has more rows than fit.
fn shown_of(rows: usize, area: Rect) -> String {
    let room = usize::from(area.height.saturating_sub(1));
    if rows > room { format!(" ({room} of {rows})") } else { String::new() }
}

fn draw_frames(process: &str, times: &[Nanos], area: Rect, buffer: &mut Buffer) {
    let (total, worst) = (times.iter().sum::<Nanos>(), times.iter().copied().max().unwrap_or(0));
    let rate = times.len() as f64 * 1e9 / total.max(1) as f64;
    let text = left(&format!("frames of {process}: {rate:.1} fps, worst {} ", duration(worst)));
    let [label, plot] = area.layout(&Layout::horizontal([Length(text.width() as u16), Fill(1)]));
    text.render(label, buffer);
    // Each column shows the slowest of its frames, so that no stutter is averaged away.
    let columns = times.chunks(times.len().div_ceil(plot.width.max(1).into()));
    let columns = columns.filter_map(|times| times.iter().copied().max());
    Sparkline::default().data(columns).cyan().render(plot, buffer);
}

fn draw_threads(view: &View, area: Rect, buffer: &mut Buffer) {
    let rows = view.threads.iter().map(|row| {
        let cpu = right(percent(row.nanos, view.span));
        Row::new([cpu, right(row.tid.to_string()), left(&row.name), left(&row.hottest)])
    });
    let threads = left(&format!("THREAD{}", shown_of(view.threads.len(), area)));
    let table = Table::new(rows, [Length(7), Length(7), Fill(2), Fill(3)])
        .header(Row::new([right("CPU"), right("TID"), threads, left("MOSTLY IN")]).reversed())
        .row_highlight_style(Style::new().bold().underlined());
    let chosen = view.threads.iter().position(|row| Some(row.id) == view.thread);
    StatefulWidget::render(table, area, buffer, &mut TableState::new().with_selected(chosen));
}

fn draw_functions(view: &mut View, area: Rect, buffer: &mut Buffer) {
    let rows = view.functions.iter().map(|function| {
        let FunctionTime { name, times, kind, .. } = function;
        let name = match kind {
            FunctionKind::Python => left(name).green(),
            FunctionKind::Native => left(name),
            FunctionKind::Kernel => left(name).yellow(),
        };
        let [own, total] =
            [times.own(), times.total()].map(|part| right(percent(part, view.total)));
        Row::new([own, total, right(amount(times.own(), view.unit)), name, left(&place(function))])
    });
    let title = |text: &str, sort| format!("{text}{}", if view.sort == sort { "▾" } else { "" });
    let mut names = title("FUNCTION", Sort::Name);
    if let Some(row) = view.threads.iter().find(|row| Some(row.id) == view.thread) {
        names += &format!(" in thread {}", row.tid);
    }
    names += &shown_of(view.functions.len(), area);
    let [own, total] = [title("SELF", Sort::Own), title("TOTAL", Sort::Total)].map(right);
    let table = Table::new(rows, [Length(7), Length(7), Length(9), Fill(2), Fill(1)])
        .header(Row::new([own, total, right("SELF TIME"), left(&names), left("WHERE")]).reversed())
        .row_highlight_style(Style::new().bold().underlined());
    StatefulWidget::render(table, area, buffer, &mut view.cursor);
}

fn place(function: &FunctionTime) -> String {
    match function.kind {
        FunctionKind::Python => format!("{}:{}", function.module, function.first_line),
        _ => function.module.clone(),
    }
}

fn draw_callers(view: &View, area: Rect, buffer: &mut Buffer) {
    let Some(function) = view.cursor.selected().and_then(|row| view.functions.get(row)) else {
        return;
    };
    let rows = view.callers.iter().map(|(name, nanos)| {
        Row::new([right(percent(*nanos, function.times.total())), left(name)])
    });
    let heading = Row::new([
        right("SHARE"),
        left(&format!("CALLERS OF {}{}", function.name, shown_of(view.callers.len(), area))),
    ]);
    Widget::render(Table::new(rows, [Length(7), Fill(1)]).header(heading.reversed()), area, buffer);
}
