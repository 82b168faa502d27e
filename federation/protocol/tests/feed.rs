//! Tests that a subscriber converges to the publisher's state despite network faults.

use std::collections::BTreeMap;

use hansa_model::UserId;
use hansa_property::{any, check_property, prop};
use hansa_protocol::{DeltaOrder, FeedItem, FeedMessage, Publisher, Subscriber};

type UsageMap = BTreeMap<UserId, u64>;

struct FeedHarness {
    publisher_state: UsageMap,
    publisher: Publisher,
    subscriber_state: UsageMap,
    subscriber: Subscriber,
    in_flight: Vec<FeedMessage>,
}

impl FeedHarness {
    fn deliver_message(&mut self, message: FeedMessage) {
        match message {
            FeedMessage::Delta(delta) => match self.subscriber.receive_delta(&delta) {
                DeltaOrder::Apply => {
                    self.subscriber_state.retain(|_, _| !delta.is_reset);
                    for item in delta.items {
                        let FeedItem::Usage(user, amount) = item else {
                            panic!("only usage items are published")
                        };
                        self.subscriber_state.insert(user, amount);
                    }
                }
                DeltaOrder::Gap => self.in_flight.push(FeedMessage::Resend(delta.position)),
                DeltaOrder::Stale => {}
            },
            FeedMessage::Position(position) if self.subscriber.is_lagging(position) => {
                self.in_flight.push(FeedMessage::Resend(position));
            }
            FeedMessage::Resend(gap) if self.publisher.should_resend(gap) => {
                let all_items = self
                    .publisher_state
                    .iter()
                    .map(|(user, &amount)| FeedItem::Usage(user.clone(), amount));
                self.in_flight
                    .extend(self.publisher.publish_items(&all_items.collect::<Vec<_>>(), true));
            }
            _ => {}
        }
    }

    fn deliver_all_messages(&mut self) {
        while !self.in_flight.is_empty() {
            let message = self.in_flight.remove(0);
            self.deliver_message(message);
        }
    }
}

#[test]
fn feed_converges_after_loss_duplication_and_reordering() {
    let steps = prop::collection::vec((0..100, any::<prop::sample::Index>(), 0..20), 149);
    check_property(200, steps, |steps| {
        let mut harness = FeedHarness {
            publisher_state: UsageMap::new(),
            publisher: Publisher::new(0),
            subscriber_state: UsageMap::new(),
            subscriber: Subscriber::default(),
            in_flight: Vec::new(),
        };
        for (step, (user_number, message_index, fault)) in (1..).zip(steps) {
            let name = format!("u{user_number}").parse().unwrap();
            let user = UserId { name, site: "brno".parse().unwrap() };
            harness.publisher_state.insert(user.clone(), step);
            harness
                .in_flight
                .extend(harness.publisher.publish_items(&[FeedItem::Usage(user, step)], false));
            let message = harness.in_flight.remove(message_index.index(harness.in_flight.len()));
            match fault {
                0 => harness.publisher = Publisher::new(step),
                1 | 2 => {}
                3 | 4 => harness.in_flight.extend([message.clone(), message]),
                _ => harness.deliver_message(message),
            }
        }
        harness.deliver_all_messages();
        harness.in_flight.push(harness.publisher.build_position_message());
        harness.deliver_all_messages();
        assert_eq!(harness.subscriber_state, harness.publisher_state);
    });
}
