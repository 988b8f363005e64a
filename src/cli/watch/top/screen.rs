//! The live screen: graphs of the totals above a table for each group.

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;

use fanfs_control::activity::{Load, TopReport};
use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length, Min};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::text::{Group, cells, headline, silence};
use crate::cli::output::plain;
use crate::cli::watch::figures::{count, throughput};

const SAMPLES_KEPT: usize = 120;
const ROW_GRAPH_SAMPLES: usize = 20;
const FIGURE_WIDTHS: [u16; 7] = [12, 12, 6, 7, 6, 7, 6];
const NAME_WIDTH_MIN: u16 = 16;

#[derive(Clone, Copy, Debug, Default)]
enum Order {
    #[default]
    Busy,
    Bytes,
    Calls,
    Latency,
}

fn calls(load: &Load) -> f64 {
    load.data_calls_per_second + load.metadata_calls_per_second
}

impl Order {
    fn next(self) -> Self {
        match self {
            Self::Busy => Self::Bytes,
            Self::Bytes => Self::Calls,
            Self::Calls => Self::Latency,
            Self::Latency => Self::Busy,
        }
    }

    fn measure(self, load: &Load) -> f64 {
        match self {
            Self::Busy => load.busy,
            Self::Bytes => load.read_bytes_per_second + load.write_bytes_per_second,
            Self::Calls => calls(load),
            Self::Latency => load.data_latency_ms.unwrap_or(0.0).max(load.metadata_latency_ms.unwrap_or(0.0)),
        }
    }
}

/// The last `width` values, the newest at the right, each against the highest of them.
fn graph(history: &VecDeque<Load>, width: usize, measure: impl Fn(&Load) -> f64) -> String {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let values: Vec<_> = history.iter().skip(history.len().saturating_sub(width)).map(measure).collect();
    let highest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let bars: String =
        values.iter().map(|value| BARS[((value / highest * 8.0).ceil() as usize).min(8)]).collect();
    format!("{bars:>width$}")
}

fn remember(history: &mut VecDeque<Load>, load: Load, count: usize) {
    history.push_back(load);
    history.drain(..history.len().saturating_sub(count));
}

#[derive(Default)]
pub struct Screen {
    report: TopReport,
    /// Why the report is out of date.
    trouble: Option<String>,
    totals: VecDeque<Load>,
    /// The past load of the rows that have been at work lately.
    histories: HashMap<(Group, String), VecDeque<Load>>,
    order: Order,
    zoomed: Option<Group>,
}

impl Screen {
    pub fn take(&mut self, sample: anyhow::Result<TopReport>) {
        match sample {
            Ok(report) => {
                self.report = report;
                self.trouble = None;
            }
            Err(error) => return self.trouble = Some(plain(&format!("Out of date: {error:#}"))),
        }
        remember(&mut self.totals, self.report.total, SAMPLES_KEPT);
        for history in self.histories.values_mut() {
            remember(history, Load::default(), ROW_GRAPH_SAMPLES);
        }
        for group in Group::ALL {
            for row in group.rows(&self.report) {
                let history = self.histories.entry((group, row.name.clone())).or_default();
                history.pop_back();
                history.push_back(row.load);
            }
        }
        self.histories.retain(|_, history| history.iter().any(|load| calls(load) > 0.0));
    }

    /// Handles a key, and breaks if it ends the command.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let mut toggle = |group| self.zoomed = Some(group).filter(|&group| self.zoomed != Some(group));
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Char('q') => return ControlFlow::Break(()),
            KeyCode::Char('c') => toggle(Group::Client),
            KeyCode::Char('u') => toggle(Group::User),
            KeyCode::Char('d' | 'f') => toggle(Group::Directory),
            KeyCode::Char('s') => toggle(Group::Server),
            KeyCode::Char('o') => self.order = self.order.next(),
            KeyCode::Esc => self.zoomed = None,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub fn draw(&self, frame: &mut Frame) {
        let [head, totals, note, body, foot] =
            Layout::vertical([Length(1), Length(3), Length(1), Fill(1), Length(1)]).areas(frame.area());
        frame.render_widget(Line::from(headline(&self.report)).bold(), head);
        self.draw_totals(frame, totals);
        let trouble = self.trouble.clone().or_else(|| silence(&self.report));
        frame.render_widget(Line::from(trouble.unwrap_or_default()).red(), note);
        let groups = self.zoomed.as_ref().map_or(&Group::ALL[..], std::slice::from_ref);
        for (&group, &area) in
            groups.iter().zip(Layout::vertical(groups.iter().map(|_| Fill(1))).split(body).iter())
        {
            self.draw_group(frame, group, area);
        }
        let order = format!("{:?}", self.order).to_lowercase();
        let keys = format!("q quit   c clients   u users   d directories   s servers   o order: {order}");
        frame.render_widget(Line::from(keys).dim(), foot);
    }

    fn draw_totals(&self, frame: &mut Frame, area: Rect) {
        let row = |title: &str, measure: fn(&Load) -> f64, show: fn(f64) -> String| {
            let figure = format!("{title:6}{:>12} ", show(measure(&self.report.total)));
            let width = usize::from(area.width).saturating_sub(figure.len()).min(SAMPLES_KEPT);
            Line::from(vec![figure.into(), graph(&self.totals, width, measure).cyan()])
        };
        let rows = [
            row("read", |load| load.read_bytes_per_second, throughput),
            row("write", |load| load.write_bytes_per_second, throughput),
            row("calls", calls, |calls| count(calls) + "/s"),
        ];
        for (row, area) in rows.into_iter().zip(area.rows()) {
            frame.render_widget(row, area);
        }
    }

    fn draw_group(&self, frame: &mut Frame, group: Group, area: Rect) {
        let taken = FIGURE_WIDTHS.iter().map(|width| width + 1).sum::<u16>() + NAME_WIDTH_MIN + 1;
        let graph_width = (area.width.saturating_sub(taken) / 2).min(ROW_GRAPH_SAMPLES as u16);
        let measure = |load: &Load| self.order.measure(load);
        let mut loads: Vec<_> = group.rows(&self.report).iter().collect();
        loads.sort_by(|a, b| measure(&b.load).total_cmp(&measure(&a.load)));
        let aligned = |[name, figures @ ..]: [String; 8]| {
            [Line::from(name)].into_iter().chain(figures.map(|figure| Line::from(figure).right_aligned()))
        };
        let rows = loads.into_iter().take(area.height.into()).map(|row| {
            let history = self.histories.get(&(group, row.name.clone()));
            let graph =
                history.map(|history| graph(history, graph_width.into(), measure)).unwrap_or_default();
            Row::new(
                aligned(cells(group.label(&self.report, &row.name), &row.load))
                    .chain([Line::from(graph).cyan()]),
            )
        });
        let widths =
            [Min(NAME_WIDTH_MIN)].into_iter().chain(FIGURE_WIDTHS.map(Length)).chain([Length(graph_width)]);
        frame.render_widget(
            Table::new(rows, widths).header(Row::new(aligned(group.heading())).reversed()),
            area,
        );
    }
}

#[cfg(test)]
mod tests {
    use fanfs_control::activity::NamedLoad;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn sample(read_bytes_per_second: f64) -> TopReport {
        let bulk = Load { read_bytes_per_second, data_calls_per_second: 1.0, busy: 0.5, ..Load::default() };
        let chatter = Load { metadata_calls_per_second: 9.0, busy: 2.0, ..Load::default() };
        let row = |name: &str, load| NamedLoad { name: name.into(), load };
        TopReport {
            total: bulk,
            directories: vec![row("/\x1b[2J", chatter), row("/sets", bulk)],
            ..TopReport::default()
        }
    }

    fn lines(screen: &Screen, width: u16, height: u16) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        let rows = terminal.backend().buffer().content.chunks(width.into());
        rows.map(|cells| cells.iter().map(|cell| cell.symbol()).collect()).collect()
    }

    #[test]
    fn keys_choose_the_group_and_the_order_and_graphs_follow() {
        let mut screen = Screen::default();
        for rate in [512.0, 1024.0] {
            screen.take(Ok(sample(rate)));
        }
        let shown = lines(&screen, 80, 24);
        assert!(shown[1].contains("1 KiB/s") && shown[1].ends_with("▄█"), "{shown:#?}");
        assert_eq!(shown.iter().filter(|line| line.contains("META/s")).count(), 4);

        assert!(screen.press(KeyCode::Char('f').into()).is_continue());
        assert!(lines(&screen, 100, 24)[6].starts_with(r"/\u{1b}[2J"));
        assert!(screen.press(KeyCode::Char('o').into()).is_continue());
        let shown = lines(&screen, 100, 24);
        assert!(shown[6].starts_with("/sets") && shown[6].ends_with("▄█"), "{shown:#?}");
        assert!(screen.press(KeyEvent::new(KeyCode::Char('c'), KeyModifiers::CONTROL)).is_break());
    }

    #[test]
    fn a_lost_server_is_shown_and_any_size_will_do() {
        let mut screen = Screen::default();
        screen.take(Ok(sample(1.0)));
        screen.take(Err(anyhow::anyhow!("gone")));
        assert!(lines(&screen, 80, 24)[4].starts_with("Out of date: gone"));
        for (width, height) in [(1, 1), (20, 3), (300, 90)] {
            assert_eq!(lines(&screen, width, height).len(), usize::from(height));
        }
        for _ in 0..ROW_GRAPH_SAMPLES {
            screen.take(Ok(TopReport::default()));
        }
        assert!(screen.histories.is_empty() && screen.trouble.is_none());
    }
}
