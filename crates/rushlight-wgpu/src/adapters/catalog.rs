//! Numbers adapters, groups them into cards and chooses among them. Nothing here calls a driver.

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Error, Result};
use wgpu::{AdapterInfo, Backend as Api};

use super::identity::{Kind, describe, same_model, same_slot};
use super::platform::Platform;

/// One card as one API shows it.
pub struct View {
    /// Its place in the list that the catalog was made from.
    pub position: usize,
    /// Its place among the adapters of its API, the best first.
    number: usize,
    adapter: AdapterInfo,
    memory_bytes: Option<usize>,
}

impl View {
    pub fn info(&self) -> DeviceInfo {
        DeviceInfo { memory_bytes: self.memory_bytes, ..describe(self.id(), &self.adapter) }
    }

    fn id(&self) -> String {
        format!("{}:{}", self.adapter.backend.to_str(), self.number)
    }
}

/// A machine's cards, the best first. Adding OpenGL's adapters renumbers none of the others.
pub struct Catalog {
    platform: Platform,
    /// The views of each card, in the platform's order of APIs.
    cards: Vec<Vec<View>>,
}

impl Catalog {
    pub fn new(platform: Platform, adapters: &[AdapterInfo]) -> Catalog {
        let mut cards: Vec<Vec<View>> = Vec::new();
        for &api in platform.apis() {
            let mut of_api: Vec<_> =
                adapters.iter().cloned().enumerate().filter(|(_, a)| a.backend == api).collect();
            of_api.sort_by_key(|(_, adapter)| Kind::of(adapter));
            for (number, (position, adapter)) in of_api.into_iter().enumerate() {
                let card = card_of(&adapter, &cards).unwrap_or_else(|| {
                    cards.push(Vec::new());
                    cards.len() - 1
                });
                cards[card].push(View { position, number, adapter, memory_bytes: None });
            }
        }
        cards.sort_by_key(|card| {
            let adapter = &card[0].adapter;
            (!platform.default_apis().contains(&adapter.backend), Kind::of(adapter))
        });
        Catalog { platform, cards }
    }

    /// Notes the size of each adapter's memory, which `bytes` gives for its position.
    pub fn set_memory(&mut self, bytes: impl Fn(usize) -> Option<usize>) {
        for view in self.cards.iter_mut().flatten() {
            view.memory_bytes = bytes(view.position);
        }
    }

    /// Each card under its preferred API.
    pub fn list(&self) -> Result<Vec<DeviceInfo>> {
        if self.cards.is_empty() {
            return Err(self.platform.no_adapter(self.platform.apis()));
        }
        let describe = |card: &Vec<View>| DeviceInfo {
            other_ids: card[1..].iter().map(View::id).collect(),
            ..card[0].info()
        };
        Ok(self.cards.iter().map(describe).collect())
    }

    /// The adapter of `api` with this number, or with no API the card at this place in the list.
    pub fn choose(&self, api: Option<Api>, number: usize) -> Result<&View> {
        let mut views: Vec<&View> = self.cards.iter().map(|card| &card[0]).collect();
        if let Some(api) = api {
            self.platform.check(api)?;
            views = self.cards.iter().flatten().filter(|v| v.adapter.backend == api).collect();
            views.sort_by_key(|view| view.number);
        }
        if views.is_empty() {
            let tried = api.as_ref().map_or(self.platform.apis(), std::slice::from_ref);
            return Err(self.platform.no_adapter(tried));
        }
        views.get(number).copied().ok_or_else(|| {
            let prefix = api.map_or("wgpu", Api::to_str);
            let offer = |(number, view): (usize, &&View)| {
                format!("{prefix}:{number} ({})", view.info().name)
            };
            let offers: Vec<_> = views.iter().enumerate().map(offer).collect();
            Error::Unavailable(format!(
                "there is no {prefix}:{number}; use {}",
                offers.join(" or ")
            ))
        })
    }

    /// What an automatic choice tries, in order, and why it leaves out each other GPU.
    pub fn automatic(&self) -> (Vec<&View>, Vec<String>) {
        let (mut worth_trying, mut reasons) = (Vec::new(), Vec::new());
        for card in &self.cards {
            let is_default = |v: &&View| self.platform.default_apis().contains(&v.adapter.backend);
            let views = card.iter().filter(is_default);
            match Kind::of(&card[0].adapter) {
                Kind::Discrete | Kind::Integrated => worth_trying.extend(views),
                Kind::Unknown if self.platform == Platform::Browser => worth_trying.extend(views),
                Kind::Virtual | Kind::Unknown => reasons.extend(views.take(1).map(|view| {
                    let DeviceInfo { id, name, .. } = view.info();
                    format!("{id} ({name}) is neither discrete nor integrated; name it to use it")
                })),
                // The CPU back end is faster on the same cores.
                Kind::Software => {}
            }
        }
        (worth_trying, reasons)
    }
}

/// The card that `adapter` is one more view of.
fn card_of(adapter: &AdapterInfo, cards: &[Vec<View>]) -> Option<usize> {
    // An API shows a card twice only if two drivers are installed for it. The slot alone does not
    // decide: DX12 gives all cards of one model the slot of the first.
    let is_twin = |seen: &AdapterInfo| {
        seen.backend == adapter.backend
            && !(same_slot(seen, adapter) && seen.driver != adapter.driver)
    };
    let candidates = cards.iter().enumerate().filter(|(_, card)| {
        card.iter().any(|view| same_model(&view.adapter, adapter))
            && !card.iter().any(|view| is_twin(&view.adapter))
    });
    let best = candidates
        .min_by_key(|(_, card)| !card.iter().any(|view| same_slot(&view.adapter, adapter)));
    best.map(|(position, _)| position)
}
