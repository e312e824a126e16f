//! Telling a silent connection from a peer that is merely stopped or slow.
//!
//! The peer's kernel answers data and probes whatever its process does, so a connection is
//! silent when that kernel has owed an answer for too long. TCP's keepalive sends the probes of an
//! idle connection. Its verdict is not enough, because it does not run while data is in flight, and
//! `TCP_USER_TIMEOUT` would end the connection to a stopped peer whose buffers are full. So the
//! service thread reads the socket's own counts now and then, and gives the verdict itself. While
//! the workers sleep and nothing is in flight, it leaves that to the kernel, which is set to give up
//! at about the same time.
//!
//! ```text
//! last answer      first probe    the connection is broken  the peer is gone
//!      |---- idle ----|--------------------|------ reserve ------|
//!      |-------------------------- time -------------------------|
//! ```

use std::io;
use std::time::{Duration, Instant};

use socket2::{Socket, TcpKeepalive};
use ucs::config::{Auto, Interval};
use ucs::sys::{set_tcp_option, tcp_info};

use super::Settings;

/// The default of `UCX_KEEPALIVE_INTERVAL`.
pub(super) const USUAL_TIME: Duration = Duration::from_secs(20);
/// The longest time that the kernel accepts, in seconds.
const LONGEST: u64 = 32767;
/// From Linux 6.15 on: the longest wait between retransmissions, and between probes of a full peer.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// Longer than the kernel's first retransmission takes on a short path.
const STALL_TIME: Duration = Duration::from_millis(400);
/// The coarsest unit of the kernel's times.
const JIFFY: Duration = Duration::from_millis(10);
const TCP_ESTABLISHED: u8 = 1;
const TCP_CLOSE: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Keepalive {
    idle: Duration,
    interval: Duration,
    count: u32,
}

impl Keepalive {
    /// Derives the keepalive times from the settings. Returns `None` if keepalive is turned off.
    pub fn new(settings: &Settings) -> Option<Self> {
        let asks_for_probes = matches!(settings.keep_idle, Auto::Value(_));
        let time = settings.keepalive.0.or(asks_for_probes.then_some(USUAL_TIME))?;
        let time = time.as_secs().clamp(2, 2 * LONGEST);
        let (idle, interval) = (time / 2, (time / 10).max(1));
        let seconds = |setting: Auto<Interval>, derived| {
            let chosen = setting.unwrap_or(Interval(Some(Duration::from_secs(derived)))).0?;
            Some(Duration::from_secs(chosen.as_secs().clamp(1, LONGEST)))
        };
        Some(Self {
            idle: seconds(settings.keep_idle, idle)?,
            interval: seconds(settings.keep_interval, interval)?,
            count: settings.keep_count.unwrap_or(((time - idle) / interval) as u32),
        })
    }

    pub fn apply(self, socket: &Socket) -> io::Result<()> {
        let probes = TcpKeepalive::new().with_time(self.idle).with_interval(self.interval);
        socket.set_tcp_keepalive(&probes.with_retries(self.kernel_count()))
    }

    /// The unanswered probes after which the kernel gives up. The rest of the count is the reserve.
    fn kernel_count(self) -> u32 {
        self.count.div_ceil(2)
    }

    /// How long a peer's host may be silent.
    pub fn time(self) -> Duration {
        self.idle + self.interval * self.count
    }

    /// The last part of [`time`](Self::time), in which other routes are tried.
    pub fn reserve(self) -> Duration {
        self.interval * self.count / 2
    }

    /// How often the connections are checked.
    pub fn period(self) -> Duration {
        self.reserve() / 2
    }
}

/// What the periodic checks of one connection have shown.
#[derive(Default)]
pub(super) struct Liveness {
    is_tuned: bool,
    /// The last check found no data that the peer's host has yet to acknowledge.
    pub is_idle: bool,
    /// When a check first saw that the peer's host owed an answer that has still not come.
    owed_since: Option<Instant>,
    /// When the peer's host last answered, if the connection was found silent.
    pub lost_at: Option<Instant>,
}

impl Liveness {
    /// Checks a TCP connection. If it has been silent for too long, returns for how long.
    pub fn check(&mut self, socket: &Socket, keepalive: Keepalive) -> Option<Duration> {
        let info = tcp_info(socket).filter(|info| info.tcpi_state == TCP_ESTABLISHED);
        self.is_idle = info.is_some_and(|it| it.tcpi_unacked == 0 && it.tcpi_notsent_bytes == 0);
        let info = info?;
        if !std::mem::replace(&mut self.is_tuned, true) {
            // Otherwise the probes of a peer with full buffers come to be two minutes apart. Set
            // any earlier, this would also cut short the attempts of `UCX_TCP_SYN_CNT`.
            let longest = keepalive.interval.max(keepalive.time() / 10).as_millis().min(120_000);
            set_tcp_option(socket, TCP_RTO_MAX_MS, longest as libc::c_int);
        }
        let is_owed = info.tcpi_unacked > 0 || info.tcpi_probes > 0;
        let silence = self.silence(&info, is_owed);
        let silence = silence.filter(|&silence| silence >= keepalive.time() - keepalive.reserve());
        self.lost_at = silence.and_then(|silence| Instant::now().checked_sub(silence));
        silence
    }

    /// If the kernel has ended a connection because its probes got no answer, returns for how long
    /// that has been silent.
    pub fn check_ended(&mut self, socket: &Socket, keepalive: Keepalive) -> Option<Duration> {
        let info = tcp_info(socket).filter(|info| {
            info.tcpi_state == TCP_CLOSE && u32::from(info.tcpi_probes) >= keepalive.kernel_count()
        })?;
        let silence = Some(last_answer(&info)).filter(|&silence| {
            silence >= keepalive.idle + keepalive.interval * keepalive.kernel_count() - JIFFY
        })?;
        self.lost_at = Instant::now().checked_sub(silence);
        Some(silence)
    }

    /// The quicker verdict for a connection that another device could stand in for.
    pub fn is_stalled(&mut self, socket: &Socket) -> bool {
        let info = tcp_info(socket).filter(|info| info.tcpi_state == TCP_ESTABLISHED);
        info.is_some_and(|info| {
            // A host whose buffer is full answers at most two probes a second, so it may skip one.
            let is_owed =
                info.tcpi_unacked > 0 || info.tcpi_probes > u8::from(info.tcpi_snd_wnd == 0);
            let limit = STALL_TIME + 4 * Duration::from_micros(info.tcpi_rtt.into());
            self.silence(&info, is_owed) >= Some(limit)
        })
    }

    /// For how long the peer's host has been silent, if it has owed an answer since the last check.
    fn silence(&mut self, info: &libc::tcp_info, is_owed: bool) -> Option<Duration> {
        let (silence, now) = (last_answer(info), Instant::now());
        // A probe that was sent just now proves nothing, however long ago the one before it was.
        let was_owed = self.owed_since.filter(|&since| now - since < silence);
        self.owed_since = is_owed.then(|| was_owed.unwrap_or(now));
        (is_owed && was_owed.is_some()).then_some(silence)
    }
}

/// How long ago the peer's host last answered.
fn last_answer(info: &libc::tcp_info) -> Duration {
    Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use ucs::config::Config;

    use super::*;

    fn seconds(settings: &[(&str, &str)]) -> Option<u64> {
        let mut config = Config::defaults(crate::SETTINGS);
        settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        Keepalive::new(&config.get().unwrap()).map(|keepalive| keepalive.time().as_secs())
    }

    #[test]
    fn the_time_is_what_was_asked_for_or_a_little_less() {
        assert_eq!(seconds(&[]), Some(USUAL_TIME.as_secs()));
        for asked in (2..400).chain([3600, 2 * LONGEST]) {
            let time = seconds(&[("KEEPALIVE_INTERVAL", &asked.to_string())]).unwrap();
            assert!(time <= asked && time * 10 >= asked * 9, "{asked} s became {time} s");
        }
        assert_eq!(seconds(&[("KEEPALIVE_INTERVAL", "10ms")]), Some(2));
    }

    #[test]
    fn the_settings_of_tcp_override_their_parts_of_it() {
        let all = [("TCP_KEEPIDLE", "3s"), ("TCP_KEEPINTVL", "2s"), ("TCP_KEEPCNT", "4")];
        assert_eq!(seconds(&all), Some(11));
        assert_eq!(seconds(&[("TCP_KEEPIDLE", "1m")]), Some(70));
        assert_eq!(seconds(&[("KEEPALIVE_INTERVAL", "inf"), ("TCP_KEEPIDLE", "1s")]), Some(11));
        for name in ["KEEPALIVE_INTERVAL", "TCP_KEEPIDLE", "TCP_KEEPINTVL"] {
            assert_eq!(seconds(&[(name, "inf")]), None);
        }
    }
}
