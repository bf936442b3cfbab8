//! Frame timing: a table of figures, a plot and the longest frames for each swap chain.

use std::io::{Result, Write};

use stackloom_model::Nanos;

use super::{Detail, Table, count, counted, duration, percent, seconds, write_line};
use crate::frames::{ChainFigures, Frames, FramesChange, Latency, Pacing, Swapchain};

const PLOT_ROWS: u64 = 6;
/// The table of frames gets this part of the rows that other tables do.
const FEWER_FRAMES: usize = 5;
const PACING_HEADINGS: [&str; 10] =
    ["", ">FPS", ">1% low", ">0.1% low", ">mean", ">p50", ">p95", ">p99", ">max", ">stutters"];

pub fn write_frames(out: &mut dyn Write, frames: &Frames, detail: Detail) -> Result<()> {
    if frames.swapchains.is_empty() {
        return writeln!(
            out,
            "No frames. Record with --frames, or call stackloom.frame() in the loop."
        );
    }
    for (index, chain) in frames.swapchains.iter().take(detail.rows).enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        write_figures(out, chain)?;
        if !detail.brief && !chain.longest.is_empty() {
            write_plot(out, chain)?;
            write_longest(out, chain, detail.rows.div_ceil(FEWER_FRAMES))?;
        }
    }
    detail.write_rest(out, frames.swapchains.len())?;
    if detail.brief {
        return writeln!(out, "  A low is {}.", frames.low_definition);
    }
    writeln!(out, "\nA low is {}.", frames.low_definition)?;
    writeln!(out, "A stutter takes over 2.5 times the average of the frames before it.")?;
    if frames.swapchains.iter().any(|chain| chain.mean_thread_time.is_some()) {
        frames.evidence.caveat().map_or(Ok(()), |caveat| writeln!(out, "{caveat}"))?;
        writeln!(out, "More: stackloom why --frame worst")?;
    }
    Ok(())
}

fn pacing_row(label: &str, of: &Pacing) -> Vec<String> {
    let rates =
        [of.fps, of.low_1_percent_fps, of.low_01_percent_fps].map(|fps| format!("{fps:.1}"));
    let times = [of.mean_ns, of.p50_ns, of.p95_ns, of.p99_ns, of.max_ns].map(duration);
    [label.into()].into_iter().chain(rates).chain(times).chain([count(of.stutters)]).collect()
}

fn write_figures(out: &mut dyn Write, chain: &Swapchain) -> Result<()> {
    let Swapchain { process, pid, swapchain, pacing, .. } = chain;
    let mode = chain.present_modes.first().map(|mode| mode.0);
    let ways: Vec<_> =
        [chain.runtime].into_iter().filter(|&name| name != "Other").chain(mode).collect();
    let way = if ways.is_empty() { String::new() } else { format!(" ({})", ways.join(", ")) };
    let (frames, time) = (counted(chain.frames, "frame"), duration(pacing.total_ns));
    write_line(
        out,
        &format!("Frames: {frames} in {time}, by {process} {pid} on swap chain {swapchain}{way}"),
    )?;
    if chain.longest.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(&PACING_HEADINGS);
    table.row(pacing_row("presented", pacing));
    chain.display.inspect(|display| table.row(pacing_row("displayed", display)));
    table.write(out)?;

    let knows_fates = chain.dropped + chain.displayed > 0;
    let facts = [
        (pacing.stutters > 0).then(|| {
            format!("{} of the time in stutters", percent(pacing.stutter_ns, pacing.total_ns))
        }),
        knows_fates.then(|| format!("{} dropped", count(chain.dropped))),
        (!knows_fates).then(|| "no display times, so dropped frames are unknown".into()),
        chain.animation_error.map(|of| {
            format!("animation error {} (max {})", duration(of.mean_ns), duration(of.max_ns))
        }),
    ];
    writeln!(out, "  {}", facts.into_iter().flatten().collect::<Vec<_>>().join("; "))?;
    write_generation(out, chain)?;
    for (what, latency) in [("input", chain.input_latency), ("click", chain.click_latency)] {
        if let Some(Latency { count, mean_ns, max_ns }) = latency {
            let [mean, max] = [mean_ns, max_ns].map(duration);
            let frames = counted(count, "frame");
            writeln!(out, "  from {what} to display: {mean} (max {max}), over {frames}")?;
        }
    }
    let thread = chain.mean_thread_time;
    let means = [
        (thread.map(|time| time.cpu_ns), "on the CPU"),
        (thread.map(|time| time.blocked_ns), "blocked"),
        (thread.map(|time| time.gil_wait_ns), "waiting for the GIL"),
        (thread.map(|time| time.runnable_ns), "waiting for a CPU"),
        (chain.mean_gpu_busy_ns, "on the GPU"),
        (chain.mean_display_latency_ns, "from present to display"),
    ];
    let means = means
        .map(|(time, what)| Some(format!("{} {what}", duration(time.filter(|&time| time > 0)?))));
    match means.into_iter().flatten().collect::<Vec<_>>().join(", ") {
        means if means.is_empty() => Ok(()),
        means => writeln!(out, "  a mean frame: {means}"),
    }
}

fn write_generation(out: &mut dyn Write, chain: &Swapchain) -> Result<()> {
    if chain.generated > 0 {
        let generated = counted(chain.generated, "generated frame");
        writeln!(out, "  {generated} between the program's own; they count only as displayed")?;
    }
    if chain.in_bursts > 0 {
        let presents = count(chain.in_bursts);
        writeln!(
            out,
            "  {presents} presents came at once after another, as with frame generation;"
        )?;
        writeln!(out, "  each such burst counts as one frame in the search for stutters")?;
    }
    Ok(())
}

fn write_plot(out: &mut dyn Write, chain: &Swapchain) -> Result<()> {
    const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let top = chain.pacing.max_ns.max(1);
    let height = |time: Nanos| (time as f64 / top as f64 * (8 * PLOT_ROWS) as f64).ceil() as u64;
    writeln!(out)?;
    for row in (0..PLOT_ROWS).rev() {
        let cell = |&time: &Nanos| EIGHTHS[height(time).saturating_sub(8 * row).min(8) as usize];
        let label =
            if row % 3 == 2 { duration(top / PLOT_ROWS * (row + 1)) } else { String::new() };
        writeln!(
            out,
            "  {label:>8} │{}",
            chain.plot.iter().map(cell).collect::<String>().trim_end()
        )?;
    }
    let (start, end) = (seconds(chain.span.0), seconds(chain.span.1));
    writeln!(
        out,
        "  {:10}{start}{end:>width$}\n",
        "",
        width = chain.plot.len().saturating_sub(start.len())
    )
}

fn write_longest(out: &mut dyn Write, chain: &Swapchain, rows: usize) -> Result<()> {
    let headings = [">frame", ">at", ">took", ">CPU", ">blocked", ">GIL wait", ">runnable"];
    let shown = if chain.mean_thread_time.is_some() { headings.len() } else { 3 };
    let mut table = Table::new(&[&headings[..shown], &[""]].concat());
    for frame in chain.longest.iter().take(rows) {
        let times = frame
            .thread_time
            .map(|of| [of.cpu_ns, of.blocked_ns, of.gil_wait_ns, of.runnable_ns].map(duration));
        let cells = [frame.frame.to_string(), seconds(frame.time_ns), duration(frame.duration_ns)];
        let cells = cells.into_iter().chain(times.unwrap_or_default()).take(shown);
        table.row(cells.chain(frame.stutter.then(|| "stutter".into())));
    }
    table.write(out)
}

pub(super) fn write_frames_change(out: &mut dyn Write, change: &FramesChange) -> Result<()> {
    let FramesChange { process, a, b } = change;
    let growth = super::diff::growth(a.pacing.mean_ns, b.pacing.mean_ns);
    write_line(out, &format!("Frames of {process}: mean frame time {growth}"))?;
    let mut table = Table::new(&[&PACING_HEADINGS[..], &[">dropped", ">frames"]].concat());
    for (label, &ChainFigures { frames, pacing, dropped }) in [("A", a), ("B", b)] {
        table.row(pacing_row(label, &pacing).into_iter().chain([dropped, frames].map(count)));
    }
    table.write(out)
}
